#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/arithmetic.h"
#include "device/device.h"

namespace tailrace {

inline constexpr int kMaxExperts = 2560;
/// A GPU chooses among this many in registers, and only among those by groups.
inline constexpr int kMaxGroupedExperts = 512;
inline constexpr int kMaxChosenExperts = 32;
inline constexpr int kMaxExpertGroups = 32;
/// Joins the sum that weights are divided by, since sigmoids may all be zero.
inline constexpr float kLeastMass = 1e-20F;

/// A row takes the `chosen` experts with the best merits, the first among equals. An expert's merit is its score, and
/// its weight the scores' softmax.
struct Routing {
  int experts = 0;
  int chosen = 0;
  /// Whether the weights of the chosen are made to sum to 1.
  bool renormalized = false;
  /// There is one more expert, the last, which every row takes. A rank then holds them all.
  bool has_shared = false;
  /// Whether a shared expert has a score, the last, whose sigmoid is its weight. Otherwise that is 1.
  bool gates_shared = true;
  /// Both merit and weight are the score's sigmoid instead.
  bool sigmoid = false;
  /// Of so many equal runs of experts, only the best `kept_groups` are chosen from. A run counts as its best merit, or
  /// with `sigmoid` as the sum of its best two.
  int groups = 1;
  int kept_groups = 1;
  /// Multiplies the weights of the chosen.
  float scale = 1;

  TAILRACE_HOST_DEVICE int taken() const { return chosen + (has_shared ? 1 : 0); }
};

/// The experts of one layer that a rank holds: those from `first` on, and perhaps none. Each list comes from
/// `WeightList::add_experts`.
struct ExpertSet {
  Routing routing;
  int hidden_size = 0;
  int first = 0;
  /// If they are not gated, their outputs are a gate's and an up projection's in turn, which `mix` joins by `gating`.
  std::vector<std::shared_ptr<const Matrix>> gate_ups;
  std::vector<std::shared_ptr<const Matrix>> downs;
  /// Null, or a value for each of the layer's experts: one to add to its merit, and one to multiply its weight by.
  std::shared_ptr<const Vector> choice_biases = nullptr;
  std::shared_ptr<const Vector> expert_scales = nullptr;

  bool alternates() const { return !gate_ups.empty() && !gate_ups.front()->gated(); }
  int held() const { return static_cast<int>(downs.size()); }
  int intermediate_size() const { return downs.empty() ? 0 : downs.front()->inputs(); }
};

struct MixOptions {
  /// An RMSNorm, applied to the experts' input.
  const Norm* norm = nullptr;
  /// f32: the router's score for each expert, then any for the shared expert.
  Rows scores = {};
  /// Empty, or the results of a shared expert that is not in the set: f32 rows to add, each times its weight.
  Rows shared = {};
  /// Adds to the residual instead of overwriting it.
  bool accumulate = true;
  /// As in Numerics.
  bool batch_invariant = false;
};

/// Device memory that receives the experts which tokens took, in an entry of `width` numbers for each.
struct RouteLog {
  /// An entry for each of the step's rows. Null: nothing is logged.
  std::uint16_t* rows = nullptr;
  /// [pages of history, kPageTokens] entries, which thus last as long as the tokens' keys and values.
  std::uint16_t* pages = nullptr;
  int width = 0;

  TAILRACE_HOST_DEVICE std::uint16_t* of_token(const Batch& batch, int first_block, int index) const {
    const std::ptrdiff_t page = batch.page(first_block + index / kPageTokens, 0);
    return pages + (page * kPageTokens + index % kPageTokens) * width;
  }

  TAILRACE_HOST_DEVICE void write(const Batch& batch, int row, int column, int expert) const {
    const BatchSequence& sequence = batch.sequences[batch.rows[row].sequence];
    const auto number = static_cast<std::uint16_t>(expert);
    rows[static_cast<std::ptrdiff_t>(row) * width + column] = number;
    if (sequence.length == 0) return;
    of_token(batch, sequence.first_block, sequence.length - sequence.rows + row - sequence.first_row)[column] = number;
  }
};

class ExpertOps {
 public:
  virtual ~ExpertOps() = default;

  /// Sums, for each row of the f32 `residual`, the weighted down(gating(gate, up)) of its chosen experts among those
  /// held. The set is among the `Needs`, and so are its first expert's matrices.
  virtual void mix(const Rows& residual, const ExpertSet& set, const MixOptions& options) = 0;

  /// Writes the experts that `mix` chooses from these scores, which have a row for each of the batch's. They are
  /// numbered among all the layer's, and fill the entries from `first_column` on, best first.
  virtual void log_routes(const Batch& batch, const ExpertSet& set, const Rows& scores, const RouteLog& log,
                          int first_column) = 0;
};

}  // namespace tailrace
