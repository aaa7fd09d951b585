#include "cpu/host_device.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "cpu/kv_cache.h"
#include "cpu/machine.h"
#include "cpu/memory.h"
#include "cpu/weights.h"

namespace tailrace::cpu {
namespace {

class PassedFence final : public Fence {
 public:
  void record() override {}
  void wait() override {}
};

void copy_bytes(void* destination, const void* source, std::size_t bytes) {
  std::copy_n(static_cast<const std::byte*>(source), bytes, static_cast<std::byte*>(destination));
}

}  // namespace

HostDevice::HostDevice(std::string kernel_path, int threads, SummarizeLogits summarize_logits)
    : kernel_path_(std::move(kernel_path)), summarize_logits_(summarize_logits), pool_(threads) {}

std::string HostDevice::description() const {
  return concat("CPU (", threads(), threads() == 1 ? " thread, " : " threads, ", kernel_path_, " kernels)");
}

std::size_t HostDevice::free_bytes() const { return available_memory(); }

Buffer HostDevice::allocate(std::size_t bytes) { return allocate_pages(bytes); }

std::unique_ptr<Fence> HostDevice::create_fence() { return std::make_unique<PassedFence>(); }

std::size_t HostDevice::page_bytes(const AttentionShape& shape) const { return PagePool::page_bytes(shape); }

std::unique_ptr<KvCache> HostDevice::create_cache(const AttentionShape& shape, int pages) {
  return std::make_unique<PagePool>(shape, pages);
}

std::size_t HostDevice::workspace_bytes(const StepLimits& limits) const {
  return Sampler::bytes(limits.vocabulary) * threads();
}

void HostDevice::reserve(const StepLimits& limits) {
  samplers_.clear();
  for (int thread = 0; thread < threads(); ++thread) samplers_.emplace_back(limits.vocabulary, summarize_logits_);
}

void HostDevice::upload(void* device_memory, const void* host_memory, std::size_t bytes) {
  copy_bytes(device_memory, host_memory, bytes);
}

void HostDevice::download(void* host_memory, const void* device_memory, std::size_t bytes) {
  copy_bytes(host_memory, device_memory, bytes);
}

void HostDevice::embed(const Matrix& table, const Batch& batch, const Rows& residual) {
  pool_.for_each(batch.row_count, [&](int index, int /*thread*/) {
    const BatchRow& row = batch.rows[index];
    const std::int32_t token = row.token >= 0 ? row.token : batch.slot_tokens[-1 - row.token];
    if (row.embedding_row >= 0) {
      std::copy_n(row_of(batch.embeddings, row.embedding_row), residual.width, row_of(residual, index));
    } else {
      static_cast<const MappedMatrix&>(table).read_weights(token, row_of(residual, index));
    }
    const BatchSequence& sequence = batch.sequences[row.sequence];
    if (sequence.length > 0) page_token(batch, sequence, token_index(sequence, index)) = token;
  });
}

void HostDevice::gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) {
  for (int row = 0; row < output.count; ++row) {
    std::copy_n(row_of(input, indices[row]), output.width, row_of(output, row));
  }
}

void HostDevice::sample(const Rows& logits, const Batch& batch, const Sampling& sampling) {
  pool_.for_each(logits.count, [&](int row, int thread) {
    samplers_.at(thread).sample({row_of(logits, row), static_cast<std::size_t>(logits.width)}, batch, sampling, row);
  });
}

}  // namespace tailrace::cpu
