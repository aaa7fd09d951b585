// The only file compiled for AVX-512.
#include "cpu/avx512/primitives.h"
#include "cpu/vector/instantiate.h"

namespace tailrace::cpu {

constinit const Kernels kAvx512Kernels = instantiate_kernels<Avx512>("avx512");
constinit const DenseKernels kAvx512Bf16Kernels = DenseGemm<Avx512Bf16>::kernels();

}  // namespace tailrace::cpu
