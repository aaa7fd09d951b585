// Tensors that another library in this process keeps on a GPU.
#pragma once

#include <cstddef>

namespace tailrace::cuda {

/// Waits for all the process's work on that GPU, and makes it current.
void wait_for_gpu(int gpu);
/// From any GPU's memory to the host's.
void download(void* to, const void* from, std::size_t bytes);

}  // namespace tailrace::cuda
