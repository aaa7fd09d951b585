#include "engine/planned_card.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "cpu/cpu_device.h"
#include "cpu/host_device.h"
#include "cuda/linear/shortlist_shape.h"
#include "cuda/shapes.h"
#include "engine/memory_plan.h"

namespace tailrace {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20U;
/// Gone before we measure: the driver's reserve and our context, and NCCL's buffers.
constexpr std::size_t kContextBytes = 768 * kMebibyte;
constexpr std::size_t kNcclBytes = 768 * kMebibyte;
/// Kernels' code, recorded steps, cuBLASLt's workspace and a product's sums.
constexpr std::size_t kFixedScratchBytes = (384 + 32 + 256) * kMebibyte;
constexpr std::size_t kAlignment = 256;

[[noreturn]] void cannot_run() { throw DeviceError("A planned card runs nothing."); }

class PlannedLoader final : public WeightLoader {
 public:
  std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType compute_type) override {
    const auto matrix = std::make_shared<cuda::CardMatrix>(source);
    matrix->packed = cuda::packed_shape(source, compute_type);
    take(matrix->packed.weight_bytes());
    if (cuda::has_bias(source)) take(sizeof(float) * matrix->packed.padded_outputs());
    if (is_scattered(source)) take(sizeof(std::int32_t) * cuda::order_words(source, matrix->packed));
    return matrix;
  }

  std::shared_ptr<const Vector> add_vector(const StoredTensor& tensor) override {
    take(sizeof(float) * tensor.elements());
    return std::make_shared<Vector>();
  }

  std::size_t device_bytes() const override { return bytes_; }
  void load_with(std::span<WeightLoader* const> /*peers*/, const LoadProgress& /*progress*/) override { cannot_run(); }

 private:
  void take(std::size_t bytes) { bytes_ += round_up(bytes, kAlignment); }

  std::size_t bytes_ = 0;
};

class PlannedCard final : public cpu::HostDevice {
 public:
  PlannedCard(std::size_t total_bytes, std::size_t taken_bytes)
      : HostDevice("", 1, nullptr), total_bytes_(total_bytes), taken_bytes_(std::min(taken_bytes, total_bytes)) {}

  std::string description() const override { return "a card of " + describe_bytes(static_cast<double>(total_bytes_)); }
  std::size_t free_bytes() const override { return total_bytes_ - taken_bytes_; }
  DType activation_type(DType compute_type) const override { return compute_type; }
  std::unique_ptr<WeightLoader> create_loader() override { return std::make_unique<PlannedLoader>(); }
  std::size_t page_bytes(const AttentionShape& shape) const override { return cuda::cache_page_bytes(shape); }

  /// As on cards before Hopper, which take the most: they write out one matrix in 16 bits for long prompts.
  std::size_t workspace_bytes(const StepLimits& limits) const override {
    std::size_t normed = 0;
    std::size_t unpacked = 0;
    std::size_t rough_head = 0;
    const Numerics& numerics = limits.attention.numerics;
    for (const auto& [matrix, rows] : limits.matrices) {
      const cuda::PackedMatrix& packed = cuda::packed_of(*matrix);
      normed = std::max(normed, size_of(DType::f16) * rows * packed.inputs);
      if (packed.quantized()) unpacked = std::max(unpacked, packed.dense_bytes());
      if (numerics.fp8_activations) unpacked = std::max(unpacked, packed.dense_bytes() / 2);
      if (cuda::has_shortlist(packed, numerics)) rough_head = cuda::rough_shape(packed).weight_bytes();
    }
    if (numerics.fp8_activations) normed += normed / 2;
    const int spans_each = numerics.batch_invariant ? cuda::kFixedSpans : 2;
    const std::size_t partial_attention =
        sizeof(float) * spans_each * limits.sequences * limits.attention.output_width();
    const std::size_t adjusted_logits = sizeof(float) * limits.sample_rows * limits.vocabulary;
    return kFixedScratchBytes + normed + unpacked + rough_head + partial_attention + adjusted_logits;
  }

  void linear(const Rows&, const Matrix&, const Rows&, const LinearOptions&) override { cannot_run(); }
  void plan_attention(const Batch&, const KvCache&, const Rope&) override { cannot_run(); }
  void attend(const Rows&, const Batch&, KvCache&, int, const Rope&, const Rows&) override { cannot_run(); }
  void attend_tiles(const Rows&, int, int, const Rows&) override { cannot_run(); }

 private:
  void normalize_row(const float*, const cpu::RowNorm&, int, float*) const override { cannot_run(); }

  std::size_t total_bytes_;
  std::size_t taken_bytes_;
};

}  // namespace

ChosenDevices plan_cards(const EngineOptions& options, std::size_t total_bytes) {
  ChosenDevices chosen;
  chosen.places = options.devices;
  if (chosen.places.empty()) {
    chosen.places.resize(options.tp);
    std::iota(chosen.places.begin(), chosen.places.end(), 0);
  }
  const auto ranks = static_cast<int>(chosen.places.size());
  const bool is_one_card = std::ranges::count(chosen.places, chosen.places.front()) == ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    chosen.devices.push_back(
        std::make_unique<PlannedCard>(total_bytes, kContextBytes + (is_one_card ? 0 : kNcclBytes)));
  }
  chosen.communicators = cpu::create_communicators(ranks);
  return chosen;
}

}  // namespace tailrace
