#pragma once

#include <string>

#include "engine/options.h"
#include "models/model.h"

// What the options and TAILRACE_SPECULATION together ask for.
namespace tailrace {

/// Throws InvalidArgumentError. The others take options that have passed.
void check_speculation(const EngineOptions& options);

/// For one sequence in one step. 0: speculation is off.
int max_drafts(const EngineOptions& options);
DrafterOptions drafter_options(const EngineOptions& options);

/// For people: "look-up", "DFlash and look-up", or empty if it is off.
std::string describe_speculation(const Model& model, const EngineOptions& options);
/// A line for the user if the variable has overruled the options. Otherwise empty.
std::string speculation_notice(const EngineOptions& options);

}  // namespace tailrace
