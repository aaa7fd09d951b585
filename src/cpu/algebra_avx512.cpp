#include "cpu/algebra_kernels.h"

namespace tailrace::cpu {

constinit const AlgebraKernels kAvx512Algebra = VectorAlgebra<float __attribute__((vector_size(64))), 4>::kernels();

}  // namespace tailrace::cpu
