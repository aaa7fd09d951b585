#include "cpu/host_device.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/machine.h"
#include "cpu/algebra.h"
#include "cpu/delta_net.h"
#include "cpu/kv_cache.h"
#include "cpu/memory.h"
#include "cpu/page_copier.h"
#include "cpu/patches.h"
#include "cpu/slots.h"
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

constexpr int kMostPatchesAtOnce = 96;

/// Limits do not say which matrix, if any, projects patches. Memory that is never written costs nothing.
ScratchSize patch_scratch_size(const Needs& needs) {
  std::size_t floats = 0;
  for (const MatrixUse& use : needs.matrices) {
    floats = std::max(floats, static_cast<std::size_t>(use.matrix->inputs()) * std::min(use.rows, kMostPatchesAtOnce));
  }
  return {floats, 0};
}

}  // namespace

HostDevice::HostDevice(std::string kernel_path, int threads, SummarizeLogits summarize_logits)
    : kernel_path_(std::move(kernel_path)), summarize_logits_(summarize_logits), pool_(threads) {}

std::string HostDevice::description() const {
  return concat("CPU (", threads(), threads() == 1 ? " thread, " : " threads, ", kernel_path_, " kernels)");
}

// Longer steps gain a CPU nothing, and would hold up decoding sequences and cancellation for many seconds.
DeviceTraits HostDevice::traits() const {
  return {.shares_memory = true,
          .isolates_rows = true,
          .shortlists_each_row = true,
          .sequences = 64,
          .prompt_rows = 512,
          .tower_rows = 2048,
          .gemm_intensity = 4,
          .attention_intensity = 2};
}

std::size_t HostDevice::free_bytes() const { return available_memory(); }

Buffer HostDevice::allocate(std::size_t bytes) { return allocate_pages(bytes); }

std::unique_ptr<Fence> HostDevice::create_fence() { return std::make_unique<PassedFence>(); }

std::unique_ptr<Algebra> HostDevice::create_algebra() { return cpu::create_algebra(kernel_path_, pool_); }

std::size_t HostDevice::page_bytes(const AttentionShape& shape) const {
  return head_page_bytes(shape) * shape.kv_heads * shape.layers;
}

std::unique_ptr<KvCache> HostDevice::create_cache(const AttentionShape& shape, int pages) {
  return std::make_unique<PagePool>(shape, pages, head_page_bytes(shape));
}

std::unique_ptr<PageCopier> HostDevice::create_page_copier(std::size_t host_bytes) {
  return cpu::create_page_copier(host_bytes);
}

std::size_t HostDevice::workspace_bytes(const Needs& needs) const {
  return Sampler::bytes(needs.vocabulary) * threads() + patch_scratch_size(needs).bytes(threads()) +
         HostAdapters::scratch_bytes(needs) + HostExperts::scratch_bytes(needs);
}

void HostDevice::reserve(const Needs& needs) {
  patches_ = Scratch(patch_scratch_size(needs), threads());
  adapters_.reserve(needs);
  experts_.reserve(needs);
  samplers_.clear();
  for (int thread = 0; thread < threads(); ++thread) samplers_.emplace_back(needs.vocabulary, summarize_logits_);
}

void HostDevice::upload(void* device_memory, const void* host_memory, std::size_t bytes) {
  copy_bytes(device_memory, host_memory, bytes);
}

void HostDevice::download(void* host_memory, const void* device_memory, std::size_t bytes) {
  copy_bytes(host_memory, device_memory, bytes);
}

void HostDevice::begin_step(const Batch& batch, const SlotStep& step) {
  for (int index = 0; index < batch.sequence_count; ++index) resume_sequence(step, index);
}

void HostDevice::embed(const Matrix& table, int first_token, const Batch& batch, const Rows& residual) {
  pool_.for_each(batch.row_count, [&](int index, int /*thread*/) {
    const BatchRow& row = batch.rows[index];
    const int output = row.token - first_token;
    if (row.embedding_row >= 0 ? batch.embeddings.count == 0 : output < 0 || output >= table.outputs()) {
      std::fill_n(row_of(residual, index), residual.width, 0.0F);
    } else if (row.embedding_row >= 0) {
      std::copy_n(row_of(batch.embeddings, row.embedding_row), residual.width, row_of(residual, index));
    } else {
      static_cast<const MappedMatrix&>(table).read_weights(output, row_of(residual, index));
    }
    const BatchSequence& sequence = batch.sequences[row.sequence];
    if (sequence.length == 0 || batch.page_tokens == nullptr) return;
    batch.history(sequence, token_index(sequence, index)) = row.token;
  });
}

void HostDevice::gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) {
  for (int row = 0; row < output.count; ++row) {
    std::copy_n(row_of(input, indices[row]), output.width, row_of(output, row));
  }
}

void HostDevice::scatter_rows(const Rows& input, const std::int32_t* indices, const Rows& output) {
  for (int row = 0; row < input.count; ++row) {
    std::copy_n(row_of(input, row), input.width, row_of(output, indices[row]));
  }
}

void HostDevice::normalize(const Rows& input, const Norm& norm, const Rows& output) {
  // A task of one short row costs less than the threads' contest for it.
  const int rows_each = std::clamp(input.count / (4 * threads()), 1, 32);
  pool_.for_each(ceil_div(input.count, rows_each), [&](int task, int /*thread*/) {
    for (int row = task * rows_each; row < std::min((task + 1) * rows_each, input.count); ++row) {
      normalize_row(row_of(input, row), RowNorm(norm), input.width, row_of(output, row));
    }
  });
}

void HostDevice::normalize_columns(const Rows& rows, int first_column, int columns, const Norm& norm) {
  pool_.for_each(rows.count, [&](int row, int /*thread*/) {
    float* values = row_of(rows, row) + first_column;
    normalize_row(values, RowNorm(norm), columns, values);
  });
}

void HostDevice::fill_rows(const Vector& vector, const Rows& rows) {
  for (int row = 0; row < rows.count; ++row) std::copy_n(values_of(vector), rows.width, row_of(rows, row));
}

void HostDevice::embed_patches(const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& residual) {
  const int tokens = embedding.tokens();
  const int patch_count = embedding.grid_side() * embedding.grid_side();
  for (int tile = 0; tile < residual.count / tokens; ++tile) {
    const Rows rows = residual.slice(tile * tokens, tokens);
    float* start = row_of(rows, 0);
    copy_bytes(start, values_of(*embedding.positions), rows.bytes());
    if (embedding.class_token) {
      std::transform(start, start + rows.width, values_of(*embedding.class_token), start, std::plus());
    }
    for (int first = 0; first < patch_count; first += kMostPatchesAtOnce) {
      const Rows patches{patches_.shared(), DType::f32, std::min(kMostPatchesAtOnce, patch_count - first),
                         embedding.projection->inputs()};
      patches_.check_holds({patches.bytes() / sizeof(float), 0}, "patch embedding", residual.count);
      pool_.for_each(patches.count, [&](int row, int /*thread*/) {
        read_patch(embedding, tiles[tile], first + row, row_of(patches, row));
      });
      linear(patches, *embedding.projection, rows.slice(tokens - patch_count + first, patches.count),
             {.accumulate = true});
    }
  }
}

void HostDevice::gate_rows(const Rows& gates, const Rows& rows) {
  pool_.for_each(rows.count, [&](int row, int /*thread*/) {
    const float* own = row_of(gates, row) + gates.width - rows.width;
    float* values = row_of(rows, row);
    for (int i = 0; i < rows.width; ++i) values[i] /= 1 + std::exp(-own[i]);
  });
}

void HostDevice::delta_net(const Rows& qkvz, const Rows& gates, const Batch& batch, const StatePool& states,
                           const DeltaNetLayer& layer, const Rows& output) {
  run_delta_net(pool_, qkvz, gates, batch, states, layer, output);
}

void HostDevice::sample(const Rows& logits, const Batch& batch, const Sampling& sampling) {
  pool_.for_each(logits.count, [&](int row, int thread) {
    samplers_.at(thread).sample({row_of(logits, row), static_cast<std::size_t>(logits.width)}, batch, sampling, row);
  });
}

void HostDevice::accept(const Batch& batch, const SlotStep& step) {
  pool_.for_each(batch.sequence_count, [&](int index, int /*thread*/) { accept_draws(batch, step, index); });
}

}  // namespace tailrace::cpu
