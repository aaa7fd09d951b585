#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/config.h"
#include "models/readers/decoder.h"

namespace tailrace {

/// Which layers `sliding_window` applies to.
enum class WindowRule : std::uint8_t {
  /// The family's own code has no window, so one that would matter is refused.
  refused,
  /// All, whatever `layer_types` says.
  all_layers,
  /// All, unless `layer_types` says otherwise.
  listed_layers,
  /// Those that `layer_types` names, or else those from `max_window_layers` on.
  later_layers,
};

/// 0 stands for a field that must be given.
struct UsualSizes {
  int vocabulary = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int layers = 0;
  int query_heads = 0;
  /// 0 gives each query head its own.
  int kv_heads = 0;
};

/// What a family's own config class assumes for a field that config.json leaves out.
struct StandardDefaults {
  UsualSizes sizes = {};
  int max_positions = 2048;
  /// 0 divides the hidden size among the heads.
  int head_dim = 0;
  double norm_epsilon = 1e-6;
  double rope_base = 10000;
  WindowRule window_rule = WindowRule::refused;
  /// Whether `sliding_window` applies when `use_sliding_window` is absent.
  bool use_sliding_window = true;
  /// 0 is none.
  int window = 0;
  int max_window_layers = 28;
  /// The share of a head that RoPE rotates. A family whose usual share is 1 takes no other.
  double rotary_share = 1;
  /// Whether the family reads `layer_types` itself.
  bool has_own_layer_types = false;
  /// Whether it takes any share, though its usual one is 1.
  bool takes_any_rotary_share = false;
  /// Whether the family reads RoPE's scaling itself.
  bool has_own_scaling = false;
  /// Whether it reads its activation, its windows, its RoPE and the tying of its head itself.
  bool reads_sizes_alone = false;
};

/// `rope_scaling` or `rope_parameters`, whichever counts.
Config rope_scaling_of(const Config& config);

/// Reads the `scaling` object's type and its figures into `rope`, which has its base and its trained length.
void read_rope_scaling(const Config& config, const Config& scaling, RopeSettings& rope);

/// `RopeSettings::axes` for an M-RoPE whose pairs go to time, height and width in turn. `usual` is `mrope_section`.
std::vector<std::int32_t> read_interleaved_axes(const Config& config, int pairs,
                                                const std::vector<std::int64_t>& usual);

/// Reads the fields that Llama's config introduced and most families share, as transformers 4 or 5 writes them.
/// Throws CheckpointError for one that asks for arithmetic that we do not have.
DecoderSettings read_standard_settings(const Config& config, const StandardDefaults& defaults);

}  // namespace tailrace
