#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "device/attention.h"
#include "device/delta_net.h"

namespace tailrace {

class LoraSet;
class Matrix;
struct ExpertSet;
struct WideLayer;

/// A matrix that `linear` will be given, and the most rows that it will multiply at once.
struct MatrixUse {
  const Matrix* matrix = nullptr;
  int rows = 0;
};

/// The worst step, from which all scratch memory is sized. The engine sets the first four counts, and each layer then
/// declares what it will run. No weight need be loaded yet, but all must outlive the device's use of this.
struct Needs {
  int rows = 0;
  int sequences = 0;
  /// The most rows of logits in one call of `sample`.
  int sample_rows = 0;
  int vocabulary = 0;
  /// Its compute type and numerics rule every op.
  AttentionShape attention = {};
  std::vector<MatrixUse> matrices = {};
  /// The most windows in one call of `plan_attention`.
  int cache_groups = 1;
  /// With no heads if there is none.
  DeltaNetShape delta_net = {};
  /// The most rows in a batch whose `decode_width` is above 1.
  int draft_rows = 0;
  /// Of a learned drafter, or with no heads.
  AttentionShape draft_attention = {};
  /// Of `attend_spans`, or 0.
  int span_head_dim = 0;
  // Each of these takes up to `rows` rows.
  std::vector<const ExpertSet*> experts = {};
  std::vector<const LoraSet*> loras = {};
  std::vector<const WideLayer*> wide_layers = {};
  /// Whether `plan_second_rope` is called.
  bool has_second_rope = false;
  /// For the rows between a sublayer's ops. Sublayers run one at a time, so they share it.
  std::size_t sublayer_bytes = 0;

  void hold_sublayer(std::size_t bytes) { sublayer_bytes = std::max(sublayer_bytes, bytes); }
};

}  // namespace tailrace
