#pragma once

#include <string>
#include <string_view>

// What trainers wrap around a model or set beside it, as it shows in the names of tensors.
namespace tailrace {

/// The name without the parts that torch.compile, DDP, FSDP, activation checkpointing and TRL add.
std::string unwrapped(const std::string& name);

/// Whether a top-level module is one of the value, reward or classification heads that trainers add.
bool is_trainers_head(std::string_view module);

}  // namespace tailrace
