// For 4-bit weights in groups of 32 or 64.
#include "cuda/linear/gemm_sm90.cuh"

namespace tailrace::cuda::hopper_gemm {

TAILRACE_HOPPER_GEMMS(, ChunkReader, false)

}  // namespace tailrace::cuda::hopper_gemm
