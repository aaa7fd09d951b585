#include "cuda/sizes/linear_scratch.h"

#include <algorithm>

#include "cuda/sizes/routes.h"

namespace tailrace::cuda {
namespace {

/// Past this, cuBLASLt multiplies in several runs of rows.
constexpr std::size_t kMaxSumsBytes = std::size_t{256} << 20U;

}  // namespace

LinearScratch carve_linear_scratch(Arena& arena, const GpuLimits& gpu, const Needs& needs) {
  const Numerics& numerics = needs.attention.numerics;
  std::size_t normed_bytes = 0;
  std::size_t sums_bytes = 0;
  std::size_t unpacked_bytes = 0;
  std::size_t rounded_rows = 0;
  std::size_t rounded_outputs = 0;
  std::size_t shifted_quads = 0;
  const PackedMatrix* head = nullptr;
  for (const MatrixUse& use : needs.matrices) {
    const PackedMatrix& matrix = packed_of(*use.matrix);
    const std::size_t rows = use.rows;
    const bool unpacked = is_unpacked(gpu, numerics, matrix, use.rows);
    const bool rounded = is_rounded(gpu, numerics, matrix, use.rows);
    const bool copied = unpacked || (rounded && !takes_w8a8(gpu, matrix));
    normed_bytes = std::max(normed_bytes, rows * matrix.inputs * 2);
    const bool has_copy = has_shortlist(matrix, numerics);
    if (!takes_gemv(gpu, numerics, has_copy ? rough_shape(matrix) : matrix, use.rows))
      sums_bytes = std::max(sums_bytes, kSplitSumsBytes);
    if (copied) unpacked_bytes = std::max(unpacked_bytes, matrix.dense_bytes() / (unpacked ? 1 : 2));
    if (copied || !matrix.quantized()) {
      sums_bytes = std::max(sums_bytes, std::min(kMaxSumsBytes, rows * matrix.padded_outputs() * sizeof(float)));
    }
    if (has_copy) head = &matrix;
    if (unpacks_by_fma(gpu, has_copy ? rough_shape(matrix) : matrix)) shifted_quads += matrix.padded_outputs() / 4;
    if (rounded) {
      rounded_rows = std::max(rounded_rows, rows);
      rounded_outputs = std::max<std::size_t>(rounded_outputs, matrix.padded_outputs());
    }
  }
  RoughHead rough_head;
  if (head != nullptr) {
    rough_head = {.matrix = rough_shape(*head),
                  .centre = arena.take<float>(head->inputs),
                  .bars = arena.take<float>(kMostShortlistedRows),
                  .energies = arena.take<float>(std::size_t{kMostShortlistedRows} * head->chunks())};
    rough_head.matrix.weights = arena.take<std::byte>(rough_head.matrix.weight_bytes());
  }
  return {
      .numerics = numerics,
      .normed = arena.take<std::byte>(normed_bytes),
      .sums = arena.take<std::byte>(sums_bytes),
      .sums_bytes = sums_bytes,
      .stream_k_flags = arena.take<int>(static_cast<std::size_t>(gpu.multiprocessors) * kMostSharers * kMostTilePanels),
      .scale_shifts = arena.take<std::uint8_t>(shifted_quads),
      .unpacked = arena.take<std::byte>(unpacked_bytes),
      .fp8_input = {arena.take<std::byte>(rounded_rows > 0 ? normed_bytes / 2 : 0), arena.take<float>(rounded_rows)},
      .fp8_weight_scales = arena.take<float>(rounded_outputs),
      .blas = arena.take<std::byte>(kBlasWorkspaceBytes),
      .head = head,
      .rough_head = rough_head};
}

}  // namespace tailrace::cuda
