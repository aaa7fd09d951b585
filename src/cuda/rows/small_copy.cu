#include "cuda/primitives.cuh"
#include "cuda/rows/small_copy.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  uint32_t* to;
  const uint32_t* from;
  int words;
};

__global__ void __launch_bounds__(kThreads) small_copy_kernel(const Arguments arguments) {
  wait_for_inputs();
  const int word = blockIdx.x * kThreads + threadIdx.x;
  if (word < arguments.words) arguments.to[word] = __ldcv(arguments.from + word);
}

}  // namespace

void small_copy_words(Launcher& launcher, void* to, const void* from, int words) {
  launcher.launch(small_copy_kernel, {dim3(ceil_div(words, kThreads)), kThreads},
                  {static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), words});
}

}  // namespace tailrace::cuda
