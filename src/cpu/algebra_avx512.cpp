#include "cpu/algebra_kernels.h"

namespace tailrace::cpu {

constinit const AlgebraKernels kAvx512Algebra = VectorAlgebra<16, 4>::kernels();

}  // namespace tailrace::cpu
