// For FP8 weights.
#include "cuda/linear/gemm_sm90.cuh"

namespace tailrace::cuda::hopper_gemm {

TAILRACE_HOPPER_GEMMS(, Fp8Reader)

}  // namespace tailrace::cuda::hopper_gemm
