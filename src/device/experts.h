#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/device.h"

namespace tailrace {

inline constexpr int kMaxExperts = 256;
inline constexpr int kMaxChosenExperts = 32;

/// A row takes the `chosen` experts with the best scores, the first among equals, and weighs each by its softmax.
struct Routing {
  int experts = 0;
  int chosen = 0;
  /// Whether that softmax is over the chosen alone.
  bool renormalized = false;
};

/// The experts of one layer that a rank holds: those from `first` on, and perhaps none. Each list's matrices agree in
/// shape and format, have no bias, and were added to their loader one straight after another.
struct ExpertSet {
  Routing routing;
  int first = 0;
  std::vector<std::shared_ptr<const Matrix>> gate_ups;
  std::vector<std::shared_ptr<const Matrix>> downs;

  int held() const { return static_cast<int>(downs.size()); }
  int inner_width() const { return downs.empty() ? 0 : downs.front()->inputs(); }
};

/// One of a row's experts. A row and a choice make a pair, whose number is row * `chosen` + the choice's place.
struct ExpertChoice {
  /// Among those held, or -1 for another rank's.
  std::int32_t expert = -1;
  float weight = 0;
};

/// What `mix` works in.
struct ExpertScratch {
  /// Points to no memory yet. It serves any set of the same sizes.
  static ExpertScratch unplaced(const ExpertSet& set, int rows, int width, DType activation_type) {
    const int pairs = rows * set.routing.chosen;
    return {.normed = {nullptr, activation_type, rows, width},
            .gated = {nullptr, activation_type, pairs, set.inner_width()},
            .terms = {nullptr, activation_type, pairs, width},
            .choices = {nullptr, DType::i32, pairs, sizeof(ExpertChoice) / sizeof(std::int32_t)},
            .members = {nullptr, DType::i32, set.held(), rows},
            .counts = {nullptr, DType::i32, 1, set.held()}};
  }

  std::array<Rows*, 6> all() { return {&normed, &gated, &terms, &choices, &members, &counts}; }

  Rows normed;
  /// These three have a row for each pair.
  Rows gated;
  Rows terms;
  Rows choices;
  /// Each expert's pairs, and how many it has. The counts must start as zeros, and every call leaves them so.
  Rows members;
  Rows counts;
};

struct MixOptions {
  /// An RMSNorm, applied to the experts' input.
  const Norm* norm = nullptr;
  /// f32: the router's score for each expert, then any for the shared expert.
  Rows scores = {};
  /// Empty, or f32 rows to add, each times the sigmoid of its last score.
  Rows shared = {};
  /// Adds to the residual instead of overwriting it.
  bool accumulate = true;
  /// As in Numerics.
  bool batch_invariant = false;
};

class ExpertOps {
 public:
  virtual ~ExpertOps() = default;

  /// Sums, for each row of the f32 `residual`, the weighted down(silu(gate) * up) of its chosen experts among those
  /// held. The set's matrices are among the StepLimits', with as many rows.
  virtual void mix(const Rows& residual, const ExpertSet& set, const MixOptions& options,
                   const ExpertScratch& scratch) = 0;
};

}  // namespace tailrace
