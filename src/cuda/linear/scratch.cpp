#include "cuda/linear/scratch.h"

#include <algorithm>

#include "cuda/linear/blas.h"
#include "cuda/linear/routes.h"
#include "cuda/linear/tiling.h"

namespace tailrace::cuda {
namespace {

/// Past this, cuBLASLt multiplies in several runs of rows.
constexpr std::size_t kMaxSumsBytes = std::size_t{256} << 20U;

}  // namespace

LinearScratch carve_linear_scratch(Carver& carver, const CardLimits& card, const StepLimits& limits) {
  const Numerics& numerics = limits.attention.numerics;
  std::size_t normed_bytes = 0;
  std::size_t sums_bytes = 0;
  std::size_t unpacked_bytes = 0;
  std::size_t rounded_rows = 0;
  std::size_t rounded_outputs = 0;
  const PackedMatrix* head = nullptr;
  for (const MatrixUse& use : limits.matrices) {
    const PackedMatrix& matrix = packed_of(*use.matrix);
    const std::size_t rows = use.rows;
    const bool unpacked = is_unpacked(card, numerics, matrix, use.rows);
    const bool rounded = is_rounded(numerics, matrix, use.rows);
    normed_bytes = std::max(normed_bytes, rows * matrix.inputs * 2);
    if (!is_few(numerics, use.rows)) sums_bytes = std::max(sums_bytes, kSplitSumsBytes);
    if (unpacked || rounded) unpacked_bytes = std::max(unpacked_bytes, matrix.dense_bytes() / (unpacked ? 1 : 2));
    if (unpacked || rounded || !matrix.quantized()) {
      sums_bytes = std::max(sums_bytes, std::min(kMaxSumsBytes, rows * matrix.padded_outputs() * sizeof(float)));
    }
    if (has_shortlist(matrix, numerics)) head = &matrix;
    if (rounded) {
      rounded_rows = std::max(rounded_rows, rows);
      rounded_outputs = std::max<std::size_t>(rounded_outputs, matrix.padded_outputs());
    }
  }
  RoughHead rough_head;
  if (head != nullptr) {
    rough_head = {.matrix = rough_shape(*head),
                  .centre = carver.take<float>(head->inputs),
                  .bars = carver.take<float>(kMostShortlistedRows),
                  .energies = carver.take<float>(std::size_t{kMostShortlistedRows} * head->chunks())};
    rough_head.matrix.weights = carver.take<std::byte>(rough_head.matrix.weight_bytes());
  }
  return {
      .numerics = numerics,
      .normed = carver.take<std::byte>(normed_bytes),
      .sums = carver.take<std::byte>(sums_bytes),
      .sums_bytes = sums_bytes,
      .unpacked = carver.take<std::byte>(unpacked_bytes),
      .fp8_input = {carver.take<std::byte>(rounded_rows > 0 ? normed_bytes / 2 : 0), carver.take<float>(rounded_rows)},
      .fp8_weight_scales = carver.take<float>(rounded_outputs),
      .blas = carver.take<std::byte>(Blas::kWorkspaceBytes),
      .head = head,
      .rough_head = rough_head};
}

}  // namespace tailrace::cuda
