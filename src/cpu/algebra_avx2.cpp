#include "cpu/algebra_kernels.h"

namespace tailrace::cpu {

constinit const AlgebraKernels kAvx2Algebra = VectorAlgebra<float __attribute__((vector_size(32))), 2>::kernels();

}  // namespace tailrace::cpu
