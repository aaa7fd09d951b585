#pragma once

#include <string>

#include "models/drafters/drafter_reader.h"

// The reader of each kind of drafter, in eagle.cpp and block.cpp.
namespace tailrace {

/// What the tensors of EAGLE's layer start with.
std::string eagle_layer_name(const TensorSet& tensors);
/// These two leave `drafts` at 0.
DrafterSpec read_eagle1(const DrafterReader& reader);
DrafterSpec read_eagle3(const DrafterReader& reader);

/// "dflash" or "dspark": the method that its authors would name.
std::string block_method(const DrafterConfig& config);
/// DFlash, DFlash 2 or DSpark. `drafts` is the count that it was trained for, which may exceed kMaxDrafts.
DrafterSpec read_block_drafter(const DrafterReader& reader);

}  // namespace tailrace
