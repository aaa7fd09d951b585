#include "cuda/runtime.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "cuda/graph_builder.h"

namespace tailrace::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // So that a later call is not blamed for an error that can be recovered from.
  if (status == cudaErrorMemoryAllocation) {
    throw OutOfMemoryError(concat("The GPU ran out of memory while ", action,
                                  ". Stop other programs that use it, or lower cache_max_entry_count."));
  }
  throw DeviceError(
      concat("CUDA failed while ", action, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")."));
}

Buffer allocate_on_gpu(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)), concat("allocating ", bytes, " bytes").c_str());
  return {static_cast<std::byte*>(memory), cudaFree};
}

Buffer allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, std::max<std::size_t>(bytes, 1), cudaHostAllocPortable);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw OutOfMemoryError(concat("The host could not pin ", bytes,
                                  " bytes for copies to the GPU. Free some memory, or lower max_batch_size."));
  }
  check(status, "pinning host memory");
  return {static_cast<std::byte*>(memory), cudaFreeHost};
}

OwnedStream create_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

OwnedEvent create_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return {event, cudaEventDestroy};
}

void Launcher::launch_untyped(const void* kernel, const LaunchShape& shape, const void* arguments) {
  catch_up();
  if (!configured_kernels_.contains(kernel)) {
    // The attribute is shared by every user of the GPU, so it gets the GPU's limit and not this path's.
    int gpu = 0;
    int most_shared_bytes = 0;
    int all_shared_bytes = 0;
    cudaFuncAttributes traits{};
    check(cudaGetDevice(&gpu), "finding the current GPU");
    check(cudaDeviceGetAttribute(&most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu), "reading limits");
    check(cudaDeviceGetAttribute(&all_shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu),
          "reading limits");
    check(cudaFuncGetAttributes(&traits, kernel), "loading a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most_shared_bytes - static_cast<int>(traits.sharedSizeBytes)),
          "raising a kernel's shared memory");
    // Kernels can only share a multiprocessor if they agree on how it divides its memory.
    const int percent = 100 * limits_.multiprocessor_shared_bytes / all_shared_bytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent),
          "setting a kernel's share of L1");
    configured_kernels_.insert(kernel);
  }

  const bool overlaps = limits_.hopper && overlap_next_ && (limits_.overlaps_in_graphs || !is_capturing_);
  overlap_next_ = true;
  last_was_gemm_ = shape.is_gemm;
  if (builder_ != nullptr) return builder_->add(kernel, shape, arguments, overlaps);

  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned attribute_count = 0;
  if (overlaps) {
    attributes[attribute_count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[attribute_count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[attribute_count].id = cudaLaunchAttributeClusterDimension;
    attributes[attribute_count++].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream_;
  config.attrs = attributes.data();
  config.numAttrs = attribute_count;
  void* argument_list = const_cast<void*>(arguments);
  check(cudaLaunchKernelExC(&config, kernel, &argument_list), "launching a kernel");
}

}  // namespace tailrace::cuda
