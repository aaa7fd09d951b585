#include "layers/decoder_spec.h"

#include <algorithm>

#include "base/memory_source.h"

namespace tailrace {
namespace {

template <typename Spec>
concept HasCache = requires(const Spec& spec) {
  spec.cache();
};

class ZeroTerm final : public Sublayer {
 public:
  ZeroTerm(int hidden_size, WeightList& weights) : zeros_(weights.add_vector(filled_tensor(hidden_size, 0))) {}

  void declare(Needs& /*needs*/) const override {}

  Rows run(StepContext step, const Rows& residual) const override {
    step.device.fill_rows(*zeros_, residual);
    return {};
  }

 private:
  std::shared_ptr<const Vector> zeros_;
};

}  // namespace

std::vector<const MatrixSource*> SublayerSpec::matrices() const {
  std::vector<const MatrixSource*> all;
  visit_matrices([&](const MatrixSource& matrix) { all.push_back(&matrix); });
  return all;
}

std::vector<int> SublayerSpec::settings() const {
  return std::visit([](const auto& kind) { return kind.settings(); }, body);
}

std::optional<CacheSpec> SublayerSpec::cache() const {
  return std::visit(
      []<typename Spec>(const Spec& kind) -> std::optional<CacheSpec> {
        if constexpr (HasCache<Spec>) return kind.cache();
        return {};
      },
      body);
}

std::unique_ptr<Sublayer> SublayerSpec::create(const SublayerSetup& setup) const {
  if (matrices().empty()) {
    return std::make_unique<ZeroTerm>(static_cast<int>(input_norm.weight.elements()), setup.weights);
  }
  return std::visit([&](const auto& kind) { return kind.create(add_norm(input_norm, setup.weights), setup); }, body);
}

std::vector<const SublayerSpec*> DecoderSpec::sublayers() const {
  std::vector<const SublayerSpec*> all;
  for (const LayerSpec& layer : layers) {
    for (const SublayerSpec& sublayer : layer) all.push_back(&sublayer);
  }
  return all;
}

std::vector<SublayerSpec> DecoderSpec::sharded_sublayers(Shard shard) const {
  // Those with a cache share a rank's pages, so all must divide their heads among the same ranks.
  Shard of_cached = shard;
  for (const SublayerSpec* sublayer : sublayers()) {
    std::visit(
        [&]<typename Spec>(const Spec& kind) {
          if constexpr (HasCache<Spec>) of_cached.ranks = kind.usable_ranks(of_cached.ranks);
        },
        sublayer->body);
  }
  std::vector<SublayerSpec> parts;
  for (const SublayerSpec* sublayer : sublayers()) {
    std::visit(
        [&]<typename Spec>(const Spec& kind) {
          parts.push_back({sublayer->input_norm, kind.shard(HasCache<Spec> ? of_cached : shard)});
        },
        sublayer->body);
  }
  return parts;
}

}  // namespace tailrace
