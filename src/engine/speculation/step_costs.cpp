#include "engine/speculation/step_costs.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "base/weight_formats.h"

namespace tailrace {
namespace {

/// What a GPU could read in the gaps between one sublayer's kernels.
constexpr double kGapBytes = 18e6;

double bytes_of(const MatrixSource& matrix) {
  const WeightFormat format = matrix.slices.front().stored->format;
  const double each = format == WeightFormat::dense ? 2 : is_8_bit(format) ? 1 : 0.53;
  return each * matrix.stacked_outputs() * matrix.inputs();
}

}  // namespace

void StepCosts::Weights::add(const MatrixSource& matrix, double used_share, const DeviceTraits& traits) {
  bytes += used_share < 1 ? 0 : bytes_of(matrix);
  work += used_share * matrix.stacked_outputs() * matrix.inputs() / traits.gemm_intensity;
}

// Reading and multiplying overlap only in part, and the kernels for more rows are a little further from their limit.
// The two constants are fitted to an H100.
double StepCosts::Weights::over(double rows, double more_bytes) const {
  constexpr double kOverlap = 1.4;
  constexpr double kLossADoubling = 0.04;
  const double reading = (bytes + more_bytes) * (1 + kLossADoubling * std::log2(rows));
  return std::pow(std::pow(reading, kOverlap) + std::pow(rows * work, kOverlap), 1 / kOverlap);
}

StepCosts::StepCosts(const Model& model, const DeviceTraits& traits) {
  const DecoderSpec& decoder = model.decoder;
  const double gap_bytes = traits.runs_ahead ? kGapBytes : 0;
  for (const SublayerSpec* sublayer : decoder.sublayers()) {
    dense_.bytes += gap_bytes;
    if (const auto* experts = std::get_if<ExpertsSpec>(&sublayer->body)) {
      chosen_share_ = static_cast<double>(experts->routing.chosen) / experts->routing.experts;
      MlpSpec::visit_matrices(experts->shared, [&](const MatrixSource& matrix) { dense_.add(matrix, 1, traits); });
      for (const auto* bank : {&experts->gate_ups, &experts->downs}) {
        for (const MatrixSource& matrix : *bank) {
          dense_.add(matrix, chosen_share_, traits);
          expert_bytes_ += chosen_share_ < 1 ? bytes_of(matrix) : 0;
        }
      }
    } else {
      sublayer->visit_matrices([&](const MatrixSource& matrix) { dense_.add(matrix, 1, traits); });
    }
    if (const auto* recurrent = std::get_if<DeltaNetSpec>(&sublayer->body)) {
      state_bytes_ += 2.0 * sizeof(float) * recurrent->heads.key_dim * recurrent->heads.output_width();
    }
    if (const std::optional<CacheSpec> cache = sublayer->cache()) {
      ++windows_[cache->window];
      // A quantised cache is no faster to read than one of 8 bits.
      key_bytes_ = cache->heads.kv_heads * cache->heads.head_dim * std::max(decoder.numerics.cache_bits, 8) / 4.0;
      if (cache->wide_units == 1) key_bytes_ /= 2;
      key_work_ = 2.0 * cache->heads.query_heads * cache->heads.head_dim / traits.attention_intensity;
      // A prompt's attention multiplies about as fast as a GEMM.
      prompt_key_work_ = key_work_ * traits.attention_intensity / traits.gemm_intensity;
    }
  }
  dense_.add(decoder.head.slices.empty() ? decoder.embeddings : decoder.head, 1, traits);

  if (!model.drafter) return;
  const DrafterSpec& drafter = *model.drafter;
  const auto add = [&](const MatrixSource& matrix) { drafter_.add(matrix, 1, traits); };
  for (const DraftLayerSpec& layer : drafter.layers) {
    AttentionSpec::visit_matrices(layer.attention, add);
    if (layer.latent) LatentAttentionSpec::visit_matrices(*layer.latent, add);
    MlpSpec::visit_matrices(layer.mlp, add);
    for (int chosen = 0; layer.experts && chosen < layer.experts->routing.chosen; ++chosen) {
      add(layer.experts->gate_ups.front());
      add(layer.experts->downs.front());
    }
  }
  add(drafter.head);
  drafter_.bytes += gap_bytes * static_cast<double>(2 * drafter.layers.size() + 4);
  drafter_passes_ = drafter.kind == DrafterKind::block ? 1 : drafter.drafts;
  drafter_rows_ = drafter.block_rows();
}

double StepCosts::gemms(int rows) const {
  return dense_.over(rows, expert_bytes_ * (1 - std::pow(1 - chosen_share_, rows)));
}

double StepCosts::keys(int length) const {
  double total = 0;
  for (const auto& [window, layers] : windows_)
    total += 1.0 * layers * (window == 0 ? length : std::min(length, window));
  return total;
}

double StepCosts::drafter(int sequences) const { return drafter_passes_ * drafter_.over(sequences * drafter_rows_); }

}  // namespace tailrace
