// The kernels behind ExpertOps. experts.cpp chooses among them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/linear/kernels.h"
#include "device/common/expert_scratch.h"

namespace tailrace::cuda {

/// Matrices of one shape, which lie evenly spaced.
struct MatrixBank {
  PackedMatrix first;
  std::size_t stride = 0;
  GateCurve curve = {};
};

/// One call of `mix`, in the terms that a kernel can take.
struct Mixture {
  Rows residual;
  Routing routing;
  int first_expert = 0;
  int held = 0;
  Rows scores;
  const float* choice_biases = nullptr;
  const float* expert_scales = nullptr;
  const float4* norm_weight = nullptr;
  float norm_epsilon = 0;
  Rows shared;
  bool accumulate = false;
  bool batch_invariant = false;
  ExpertScratch scratch;

  int pairs() const { return residual.count * routing.taken(); }
  Rows counts() const { return {scratch.counts.data, DType::i32, 1, held}; }
  TAILRACE_HOST_DEVICE int* progress() const { return static_cast<int*>(scratch.counts.data) + scratch.counts.width; }
};

inline constexpr int kMostGemvChoices = 16;

/// All of `mix` in two launches, for rows so few that they seldom share an expert.
void mix_by_gemv(Launcher& launcher, const Mixture& mixture, const MatrixBank& gate_ups, const MatrixBank& downs);

/// Fills the scratch's normed rows, choices, members and counts.
void route_rows(Launcher& launcher, const Mixture& mixture);
/// As `ExpertOps::log_routes`. Of the mixture it reads only the routing, the scores and the choice biases.
void log_routes(Launcher& launcher, const Mixture& mixture, const Batch& batch, const RouteLog& log, int first_column);
/// Sums each row's terms into the residual, and clears the counts and the progress.
void combine_terms(Launcher& launcher, const Mixture& mixture);

/// Multiplies each pair's row of input by its expert's matrix, into its own row of output.
struct GroupedGemm {
  MatrixBank bank;
  Rows input;
  /// How many consecutive pairs share a row of input.
  int sharers = 1;
  Rows output;
};

/// Writes each pair's row of input to its own row of `ordered`, in its matrix's `input_order`. They may be the same.
/// The matrix has no padding among its inputs, and a row fits in shared memory.
void order_inputs(Launcher& launcher, const Mixture& mixture, const GroupedGemm& gemm, const Rows& ordered);

// Neither uses split-K, so a row's bits do not depend on its batch.
void grouped_gemm_sm80(Launcher& launcher, const Mixture& mixture, const GroupedGemm& gemm);
void grouped_gemm_sm90(Launcher& launcher, TensorMaps& maps, const Mixture& mixture, const GroupedGemm& gemm);
/// In one launch, the second reading what the first writes. False, with nothing done, if they need different kernels.
bool both_grouped_gemms_sm90(Launcher& launcher, TensorMaps& maps, const Mixture& mixture,
                             const std::array<GroupedGemm, 2>& gemms);

}  // namespace tailrace::cuda
