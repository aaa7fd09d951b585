#pragma once

#include <string>

#include "backends/device_choice.h"
#include "cluster/node_options.h"

namespace tailrace {

/// RoPE's f32 positions are exact up to here.
inline constexpr int kMaxSessionLength = 1 << 24;

struct EngineOptions : DeviceOptions {
  // These four are as in `ModelOptions`.
  std::string model_format;
  std::string config_overrides;
  double rope_scaling_factor = 0;
  bool language_model_only = false;
  /// Lets requests ask for `Request::routed_experts`.
  bool enable_return_routed_experts = false;
  /// The most tiles that the tower encodes in one step, and the encoded tiles kept. 0: chosen for the device.
  int max_tile_batch = 0;
  int tile_cache_size = 0;
  /// The least that a step waits for its masks before it goes on without the rows that lack them.
  double mask_wait_seconds = 0.002;
  // These three are for tests and benchmarks.
  /// As `DrafterOptions::rounds`.
  bool round_drafter = true;
  /// Whether a long match takes the place of a learned drafter's drafts.
  bool lookup_overrules = true;
  /// In place of the budget, every step verifies all the drafts that it can.
  bool fixed_drafts = false;
  /// With several nodes, `tp` counts the ranks of all, and `devices` lists this node's.
  NodeOptions nodes;
};

struct ModelOptions;
ModelOptions model_options(const EngineOptions& options);

/// Throws InvalidArgumentError for a number that suits no model or device.
void validate(const EngineOptions& options);

}  // namespace tailrace
