#include "cpu/vector/vector_device.h"

#include "cpu/host_device.h"
#include "cpu/vector/attention.h"
#include "cpu/vector/linear.h"
#include "cpu/vector/shortlist.h"
#include "cpu/vector/tile_attention.h"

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
        tile_attention_(kernels_, pool()) {}

  std::unique_ptr<WeightLoader> create_loader() override {
    return cpu::create_loader(
        [this](const MatrixSource& source, DType compute_type) {
          return std::make_shared<BlockedMatrix>(source, compute_type, kernels_);
        },
        pool());
  }

  std::size_t workspace_bytes(const StepLimits& limits) const override {
    return HostDevice::workspace_bytes(limits) + linear_.scratch_size(limits).bytes(threads()) +
           Shortlist::scratch_size(limits).bytes(threads()) +
           Attention::scratch_size(limits.attention, limits.rows).bytes(threads()) +
           TileAttention::scratch_size().bytes(threads());
  }

  void reserve(const StepLimits& limits) override {
    HostDevice::reserve(limits);
    linear_.reserve(limits);
    shortlist_.reserve(limits);
    attention_.reserve(limits);
    tile_attention_.reserve();
  }

  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    const auto& blocked = static_cast<const BlockedMatrix&>(matrix);
    if (options.samples != nullptr && Shortlist::applies(blocked)) {
      shortlist_.run(input, blocked, output, options);
    } else {
      linear_.run(input, blocked, output, options);
    }
  }

  void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope) override {
    attention_.plan(batch, cache.shape(), rope);
  }

  void attend(const Rows& qkv, const Batch& batch, KvCache& cache, int layer, const Rope& rope,
              const Rows& output) override {
    attention_.run(qkv, batch, static_cast<const PagePool&>(cache), layer, rope, output);
  }

  void attend_tiles(const Rows& qkv, int tokens, int heads, const Rows& output) override {
    tile_attention_.run(qkv, tokens, heads, output);
  }

 private:
  void normalize_row(const float* input, const RowNorm& norm, int width, float* output) const override {
    kernels_.normalize(input, norm, width, output);
  }

  std::size_t head_page_bytes(const AttentionShape& shape) const override {
    return PageLayout(shape.head_size).bytes(shape.numerics.cache_bits);
  }

  const Kernels kernels_;
  Linear linear_;
  Shortlist shortlist_;
  Attention attention_;
  TileAttention tile_attention_;
};

}  // namespace

std::unique_ptr<Device> create_vector_device(const Kernels& kernels, int threads) {
  return std::make_unique<VectorDevice>(kernels, threads);
}

}  // namespace tailrace::cpu
