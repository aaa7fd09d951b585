#include <algorithm>

#include "cuda/linear/gemm_sm90.cuh"

namespace tailrace::cuda {
namespace hopper_gemm {

TAILRACE_HOPPER_GEMMS(extern, ChunkReader, true)
TAILRACE_HOPPER_GEMMS(extern, ChunkReader, false)
TAILRACE_HOPPER_GEMMS(extern, Fp8Reader)
TAILRACE_HOPPER_GEMMS(extern, Int8Reader)
TAILRACE_HOPPER_GEMMS(extern, Fp4Reader)

}  // namespace hopper_gemm

void gemm_sm90(Launcher& launcher, TensorMaps& tensor_maps, const Rows& input, const PackedMatrix& matrix,
               const Tiling& tiling, const Epilogue& epilogue, const LinearScratch& scratch, const int* input_signal,
               const std::uint8_t* scale_shifts) {
  const GpuLimits& limits = launcher.limits();
  const int sharers = tiling.sharers;
  const int stage_bytes = tiling.stage_bytes(matrix);
  // The small kernels that follow need some shared memory to start early in.
  constexpr int kSpareBytes = 3072;
  constexpr int kMostStages = 7;
  const int ring_bytes = limits.shared_bytes_each(sharers) - StageRing::kBarrierBytes - (sharers > 1 ? kSpareBytes : 0);
  const int stages = std::min(ring_bytes / stage_bytes, kMostStages);
  // The first input would queue behind a whole ring of weights, and so would the loads of a small kernel that makes it.
  const int early_stages = std::min(stages, launcher.follows_gemm() ? 4 : tiling.rows == Tiling::kRowStep ? 3 : 2);
  const TileList tiles(tiling, matrix, input.count);
  const int blocks = tiling.persistent_blocks(limits, matrix, input.count);
  const LaunchShape shape{dim3(blocks), tiling.panels * kWarpLanes + hopper_gemm::producer_threads(tiling.rows),
                          stages * stage_bytes + StageRing::kBarrierBytes, 1, true};
  const CUtensorMap boxes = tensor_maps.describe_matrices(input.data, 1, input.count, input.width, tiles.most_rows());
  const CUtensorMap chunks = matrix.quantized()
                                 ? tensor_maps.describe_chunks(matrix, tiling.panels)
                                 : tensor_maps.describe_matrices(matrix.weights, 1, matrix.padded_outputs() / 4,
                                                                 4 * matrix.inputs, tiling.panels * kPanelOutputs / 4);
  with_any_reader(matrix, [&]<typename Reader>(Reader*) {
    hopper_gemm::launch<Reader>(launcher, tiling, shape,
                                {boxes,
                                 chunks,
                                 matrix,
                                 epilogue,
                                 {tiles, tiling, matrix.chunks(), blocks, scratch},
                                 input.count,
                                 tiling.panels,
                                 stages,
                                 early_stages,
                                 input_signal,
                                 scale_shifts});
  });
}

}  // namespace tailrace::cuda
