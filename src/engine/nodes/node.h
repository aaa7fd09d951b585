#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"

// A model over several processes. While these wait for other nodes, they report a progress of 0 bytes in 0, so that
// what `progress` throws can end the wait.
namespace tailrace {

/// Node 0's engine, which sends every step to the others. It returns once all have loaded.
std::unique_ptr<Engine> lead_nodes(const Model& model, const EngineOptions& options, const LoadProgress& progress);

using Announce = std::function<void(const std::vector<std::string>& notices, const std::vector<std::string>& warnings)>;

/// The whole life of any other node: it loads, calls `announce`, and runs node 0's steps until node 0 closes.
/// Throws DeviceError if any node fails.
void follow_node(const std::filesystem::path& folder, const EngineOptions& options, const LoadProgress& progress,
                 const Announce& announce);

}  // namespace tailrace
