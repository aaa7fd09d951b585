#include "cuda/offload/pinnable_memory.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

#include "base/error.h"
#include "base/text.h"

namespace tailrace::cuda {
namespace {

// Copies may already be filling the memory, so each page is written in a way that changes nothing.
void commit_pages(const std::stop_token& stop, std::span<std::byte> memory) {
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  for (std::size_t offset = 0; offset < memory.size() && !stop.stop_requested(); offset += page_bytes) {
    std::uint32_t zero = 0;
    std::atomic_ref(*reinterpret_cast<std::uint32_t*>(&memory[offset])).compare_exchange_strong(zero, 0);
  }
}

}  // namespace

PinnableMemory::PinnableMemory(std::size_t bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw OutOfMemoryError(concat("The system refused ", describe_bytes(static_cast<double>(bytes)),
                                  " for the host cache. Lower host_cache_gb, or raise the process's limit."));
  }
  memory_ = {static_cast<std::byte*>(mapped), bytes};
  // Huge pages pin faster. A child process must not share pages that the GPU writes.
  madvise(mapped, bytes, MADV_HUGEPAGE);
  madvise(mapped, bytes, MADV_DONTFORK);
  committer_ = std::jthread(commit_pages, memory_);
}

PinnableMemory::~PinnableMemory() {
  committer_.request_stop();
  committer_.join();
  for (std::byte* range : pinned_) cudaHostUnregister(range);
  cudaGetLastError();
  munmap(memory_.data(), memory_.size());
}

void PinnableMemory::pin(std::span<std::byte> range) {
  if (cudaHostRegister(range.data(), range.size(), cudaHostRegisterDefault) == cudaSuccess) {
    pinned_.push_back(range.data());
  } else {
    cudaGetLastError();
  }
}

}  // namespace tailrace::cuda
