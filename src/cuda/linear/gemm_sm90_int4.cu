// For 4-bit weights in groups of 128.
#include "cuda/linear/gemm_sm90.cuh"

namespace tailrace::cuda::hopper_gemm {

TAILRACE_HOPPER_GEMMS(, ChunkReader, true)

}  // namespace tailrace::cuda::hopper_gemm
