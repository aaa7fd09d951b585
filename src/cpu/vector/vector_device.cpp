#include "cpu/vector/vector_device.h"

#include "cpu/host_device.h"
#include "cpu/vector/attention.h"
#include "cpu/vector/linear.h"

namespace tailrace::cpu {
namespace {

class VectorDevice final : public HostDevice {
 public:
  VectorDevice(const Kernels& kernels, int thread_count)
      : HostDevice(kernels.name, thread_count, kernels.summarize_logits),
        kernels_(kernels),
        linear_(kernels, pool()),
        attention_(kernels, pool()) {}

  std::unique_ptr<WeightLoader> create_loader() override {
    const auto block_outputs = static_cast<int>(ProductLayout{kernels_.lanes}.block_outputs());
    return cpu::create_loader(
        [=](const MatrixSource& source) { return std::make_shared<BlockedMatrix>(source, block_outputs); }, pool());
  }

  std::size_t workspace_bytes(const StepLimits& limits) const override {
    return HostDevice::workspace_bytes(limits) + linear_.scratch_size(limits).bytes(threads()) +
           Attention::scratch_size(limits.attention, limits.rows).bytes(threads());
  }

  void reserve(const StepLimits& limits) override {
    HostDevice::reserve(limits);
    linear_.reserve(limits);
    attention_.reserve(limits);
  }

  void normalize(const Rows& input, const Norm& norm, const Rows& output) override {
    pool().for_each(input.count, [&](int row, int /*thread*/) {
      kernels_.normalize(row_of(input, row), values_of(*norm.weight), norm.epsilon, input.width, row_of(output, row));
    });
  }

  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    linear_.run(input, static_cast<const BlockedMatrix&>(matrix), output, options);
  }

  void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope) override {
    attention_.plan(batch, cache.shape(), rope);
  }

  void attend(const Rows& qkv, const Batch& batch, KvCache& cache, int layer, const Rope& rope,
              const Rows& output) override {
    attention_.run(qkv, batch, static_cast<const PagePool&>(cache), layer, rope, output);
  }

 private:
  const Kernels& kernels_;
  Linear linear_;
  Attention attention_;
};

}  // namespace

std::unique_ptr<Device> create_vector_device(const Kernels& kernels, int threads) {
  return std::make_unique<VectorDevice>(kernels, threads);
}

}  // namespace tailrace::cpu
