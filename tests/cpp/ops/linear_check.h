#pragma once

#include <vector>

#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {

enum LinearFlags : unsigned {
  kGated = 1U << 0U,
  /// Every stored matrix but the second has a bias.
  kBiased = 1U << 1U,
  kNormed = 1U << 2U,
  kAccumulated = 1U << 3U,
  kWideOutput = 1U << 4U,
  /// A few input channels are a thousand times the rest.
  kPlanted = 1U << 5U,
  /// With kNormed: the norm is a LayerNorm.
  kCentred = 1U << 6U,
  kScaled = 1U << 7U,
  kAddend = 1U << 8U,
  /// Rounding the input to 8 bits loses nothing, so no tolerance is given for it.
  kWholeSteps = 1U << 9U,
  /// With kGated: another `Gating` than silu.
  kGeluGated = 1U << 10U,
  kClamped = 1U << 11U,
};

struct SliceSpec {
  int stored = 0;
  int first_output = 0;
  int outputs = 0;
};

struct LinearCase {
  Format format;
  /// The outputs of each stored matrix.
  std::vector<int> stored_outputs;
  int inputs = 0;
  unsigned flags = 0;
  /// Empty for each stored matrix whole.
  std::vector<SliceSpec> slices = {};
  Activation activation = Activation::none;
  /// As in MatrixSource, of stored matrices with `stored_inputs`. 0 is just `inputs`.
  int first_input = 0;
  int stored_inputs = 0;
  /// In rising order. Empty for those that `check_linear` chooses.
  std::vector<int> row_counts = {};
};

/// The definition of a gated output.
double gated_value(Gating gating, double gate, double up);

/// Checks one matrix at row counts on both sides of every tile's edge. The plain path is held to the definition in
/// double precision, and the others to the plain path. On a CPU the row counts stop where they would be slow.
void check_linear(const Target& target, Rig& rig, const LinearCase& spec);

}  // namespace tailrace::ops
