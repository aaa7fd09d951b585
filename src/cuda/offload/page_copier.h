#pragma once

#include <cstddef>
#include <memory>

#include "cuda/gpu_queue.h"
#include "device/page_copier.h"

namespace tailrace::cuda {

/// The queue outlives it.
std::unique_ptr<PageCopier> create_page_copier(GpuQueue& queue, std::size_t host_bytes);

}  // namespace tailrace::cuda
