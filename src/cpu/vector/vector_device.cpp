#include "cpu/vector/vector_device.h"

#include "cpu/host_device.h"
#include "cpu/vector/attention.h"
#include "cpu/vector/linear.h"
#include "cpu/vector/shortlist.h"
#include "cpu/vector/span_attention.h"
#include "cpu/vector/wide_pages.h"

namespace tailrace::cpu {
namespace {

class VectorDevice final : public HostDevice {
 public:
  VectorDevice(const Kernels& kernels, int thread_count)
      : HostDevice(kernels.name, thread_count, kernels.summarize_logits),
        kernels_(kernels),
        linear_(kernels_, pool()),
        shortlist_(kernels_, linear_, pool()),
        attention_(kernels_, pool()),
        span_attention_(kernels_, pool()) {}

  std::unique_ptr<WeightLoader> create_loader() override {
    return cpu::create_loader(
        [this](const MatrixSource& source, DType compute_type) {
          return std::make_shared<BlockedMatrix>(source, compute_type, kernels_);
        },
        pool());
  }

  std::size_t workspace_bytes(const Needs& needs) const override {
    return HostDevice::workspace_bytes(needs) + linear_.scratch_size(needs).bytes(threads()) +
           Shortlist::scratch_size(needs).bytes(threads()) + Attention::scratch_size(needs).bytes(threads()) +
           SpanAttention::scratch_size().bytes(threads()) + VectorWideOps::scratch_size(needs).bytes(threads());
  }

  void reserve(const Needs& needs) override {
    HostDevice::reserve(needs);
    linear_.reserve(needs);
    shortlist_.reserve(needs);
    attention_.reserve(needs);
    span_attention_.reserve();
    wide_ops_.reserve(needs, threads());
  }

  WideOps& wide_ops() override { return wide_ops_; }

  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    const auto& blocked = static_cast<const BlockedMatrix&>(matrix);
    if (options.samples != nullptr && Shortlist::applies(blocked)) {
      shortlist_.run(input, blocked, output, options);
    } else {
      linear_.run(input, blocked, output, options);
    }
  }

  void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope,
                      std::span<const int> /*windows*/) override {
    attention_.plan(batch, cache.shape(), rope);
  }

  void plan_second_rope(const Batch& batch, const KvCache& /*cache*/, const Rope& rope) override {
    attention_.compute_angles(batch, rope);
  }

  void write_cache(const Rows& keys_and_values, const Batch& batch, KvCache& cache, const PagedLayer& layer,
                   const Rope& rope) override {
    attention_.write(keys_and_values, 0, batch, static_cast<const PagePool&>(cache), layer, rope);
  }

  void attend_paged(const Rows& qkv, const Batch& batch, KvCache& cache, const PagedLayer& layer, const Rope& rope,
                    const Rows& output) override {
    attention_.run(qkv, batch, static_cast<const PagePool&>(cache), layer, rope, output);
  }

  void attend_spans(const Rows& qkv, const Spans& spans, int heads, const Rows& output) override {
    for (const SpanRun& run : spans) {
      const RowSpan rows{run.first_row, run.rows()};
      span_attention_.run(rows.of(qkv), run.length, heads, rows.of(output));
    }
  }

 private:
  void normalize_row(const float* input, const RowNorm& norm, int width, float* output) const override {
    kernels_.normalize(input, norm, width, output);
  }

  std::size_t head_page_bytes(const AttentionShape& shape) const override {
    return PageLayout(shape.head_dim).bytes(shape.numerics.cache_bits);
  }

  const Kernels kernels_;
  Linear linear_;
  Shortlist shortlist_;
  Attention attention_;
  SpanAttention span_attention_;
  VectorWideOps wide_ops_{*this, kernels_, pool()};
};

}  // namespace

std::unique_ptr<Device> create_vector_device(const Kernels& kernels, int threads) {
  return std::make_unique<VectorDevice>(kernels, threads);
}

}  // namespace tailrace::cpu
