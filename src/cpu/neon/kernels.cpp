// The only file compiled for Arm's dot products. The guard is for tools that read every file on another processor.
#ifdef __aarch64__
#include "cpu/neon/primitives.h"
#include "cpu/vector/instantiate.h"

namespace tailrace::cpu {

constinit const Kernels kNeonKernels = instantiate_kernels<Neon>("neon");

}  // namespace tailrace::cpu
#endif
