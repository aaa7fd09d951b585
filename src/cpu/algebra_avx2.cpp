#include "cpu/algebra_kernels.h"

namespace tailrace::cpu {

constinit const AlgebraKernels kAvx2Algebra = VectorAlgebra<8, 2>::kernels();

}  // namespace tailrace::cpu
