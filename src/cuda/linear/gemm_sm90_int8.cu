// For int8 weights.
#include "cuda/linear/gemm_sm90.cuh"

namespace tailrace::cuda::hopper_gemm {

TAILRACE_HOPPER_GEMMS(, Int8Reader)

}  // namespace tailrace::cuda::hopper_gemm
