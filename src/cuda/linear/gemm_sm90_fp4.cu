// For MXFP4 and NVFP4 weights.
#include "cuda/linear/gemm_sm90.cuh"

namespace tailrace::cuda::hopper_gemm {

TAILRACE_HOPPER_GEMMS(, Fp4Reader)

}  // namespace tailrace::cuda::hopper_gemm
