#pragma once

#include <memory>
#include <vector>

#include "base/arithmetic.h"
#include "device/device.h"

namespace tailrace {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxChosenExperts = 32;

/// A row takes the `chosen` experts with the best scores, the first among equals, and weighs each by its softmax.
struct Routing {
  int experts = 0;
  int chosen = 0;
  /// Whether that softmax is over the chosen alone.
  bool renormalized = false;
  /// There is one more expert, the last, which every row takes with the sigmoid of its score for a weight. A rank then
  /// holds them all.
  bool has_shared = false;

  TAILRACE_HOST_DEVICE int taken() const { return chosen + (has_shared ? 1 : 0); }
};

/// The experts of one layer that a rank holds: those from `first` on, and perhaps none. Each list comes from
/// `WeightList::add_experts`.
struct ExpertSet {
  Routing routing;
  int hidden_size = 0;
  int first = 0;
  std::vector<std::shared_ptr<const Matrix>> gate_ups;
  std::vector<std::shared_ptr<const Matrix>> downs;

  int held() const { return static_cast<int>(downs.size()); }
  int intermediate_size() const { return downs.empty() ? 0 : downs.front()->inputs(); }
};

struct MixOptions {
  /// An RMSNorm, applied to the experts' input.
  const Norm* norm = nullptr;
  /// f32: the router's score for each expert, then any for the shared expert.
  Rows scores = {};
  /// Empty, or the results of a shared expert that is not in the set: f32 rows to add, each times the sigmoid of its
  /// last score.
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
  /// held. The set is among the `Needs`, and so are its first expert's matrices.
  virtual void mix(const Rows& residual, const ExpertSet& set, const MixOptions& options) = 0;
};

}  // namespace tailrace
