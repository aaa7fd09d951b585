// The only file compiled for AVX2, FMA and F16C.
#include "cpu/avx2/primitives.h"
#include "cpu/vector/instantiate.h"

namespace tailrace::cpu {

constinit const Kernels kAvx2Kernels = instantiate_kernels<Avx2>("avx2");

}  // namespace tailrace::cpu
