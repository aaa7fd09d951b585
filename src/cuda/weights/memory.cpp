#include "cuda/weights/memory.h"

#include "base/error.h"
#include "cuda/caller_context.h"
#include "cuda/foreign_memory.h"

namespace tailrace::cuda {
namespace {

void copy_and_wait(void* to, const void* from, std::size_t bytes) {
  const OwnedStream stream = create_stream();
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()), "moving weights");
  check(cudaStreamSynchronize(stream.get()), "moving weights");
}

}  // namespace

bool WeightBlock::bring_in(std::size_t bytes) {
  if ((on_gpu_ || on_host_) && bytes != bytes_) throw DeviceError("The new weights are laid out unlike the old ones.");
  if (on_gpu_ || bytes == 0) return true;
  Buffer memory = allocate_on_gpu(bytes);
  if (on_host_) {
    copy_and_wait(memory.get(), on_host_.get(), bytes);
  } else {
    const OwnedStream stream = create_stream();
    check(cudaMemsetAsync(memory.get(), 0, bytes, stream.get()), "clearing the weights' padding");
    check(cudaStreamSynchronize(stream.get()), "clearing the weights' padding");
  }
  on_gpu_ = std::move(memory);
  bytes_ = bytes;
  return on_host_ != nullptr;
}

void WeightBlock::leave(bool keeps_values) {
  if (!keeps_values) {
    on_host_.reset();
  } else if (on_gpu_) {
    if (!on_host_) on_host_ = allocate_pinned(bytes_);
    copy_and_wait(on_host_.get(), on_gpu_.get(), bytes_);
  }
  on_gpu_.reset();
}

void GpuWeightMemory::leave_device(bool keeps_model) {
  check(cudaSetDevice(gpu), "selecting the GPU");
  blocks[0]->leave(keeps_model);
  blocks[1]->leave(true);
}

void wait_for_gpu(int gpu) {
  check(cudaSetDevice(gpu), "selecting a tensor's GPU");
  check(cudaDeviceSynchronize(), "waiting for a tensor");
}

void download(void* to, const void* from, std::size_t bytes) {
  cudaPointerAttributes place{};
  check(cudaPointerGetAttributes(&place, from), "finding where a tensor lies");
  const CallerContext kept;
  check(cudaSetDevice(place.device), "selecting a tensor's GPU");
  copy_and_wait(to, from, bytes);
}

}  // namespace tailrace::cuda
