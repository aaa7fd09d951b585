#include "layers/decoder_spec.h"

#include <algorithm>

#include "base/memory_source.h"
#include "device/communicator.h"

namespace tailrace {
namespace {

template <typename Spec>
concept HasCache = requires(const Spec& spec) {
  spec.cache();
};

class ZeroTerm final : public Sublayer {
 public:
  ZeroTerm(int hidden_size, bool has_joint_norms, WeightList& weights)
      : zeros_(weights.add_vector(filled_tensor(hidden_size, 0))), has_joint_norms_(has_joint_norms) {}

  void declare(Needs& /*needs*/) const override {}

  Rows run(StepContext step, const Rows& residual) const override {
    if (has_joint_norms_) {
      // The other ranks wait for this one's term of their mean squares.
      step.device.fill_rows(*zeros_, residual);
      step.extras.communicator->all_reduce({residual.data, DType::f32, residual.count, kMeanSquaresWidth});
    }
    step.device.fill_rows(*zeros_, residual);
    return {};
  }

 private:
  std::shared_ptr<const Vector> zeros_;
  bool has_joint_norms_;
};

bool norms_jointly(const SublayerSpec* sublayer) {
  const auto* attention = std::get_if<AttentionSpec>(&sublayer->body);
  return attention != nullptr && attention->joint_norms;
}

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
    return std::make_unique<ZeroTerm>(static_cast<int>(input_norm.weight.elements()), norms_jointly(this),
                                      setup.weights);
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

bool DecoderSpec::sees_whole_images() const {
  return std::ranges::any_of(sublayers(), [](const SublayerSpec* sublayer) {
    const auto* attention = std::get_if<AttentionSpec>(&sublayer->body);
    return attention != nullptr && attention->sees_whole_images;
  });
}

RouteShape DecoderSpec::route_shape() const {
  RouteShape routes;
  for (const LayerSpec& layer : layers) {
    const auto found = std::ranges::find_if(
        layer, [](const SublayerSpec& sublayer) { return std::holds_alternative<ExpertsSpec>(sublayer.body); });
    if (found == layer.end()) {
      routes.dense_layers.push_back(routes.layers);
    } else {
      routes.chosen = std::get<ExpertsSpec>(found->body).routing.chosen;
    }
    ++routes.layers;
  }
  return routes.chosen > 0 ? routes : RouteShape{};
}

bool DecoderSpec::has_joint_norms() const { return std::ranges::any_of(sublayers(), norms_jointly); }

// They share a rank's pages, so all must divide their heads among the same ranks.
int DecoderSpec::ranks_with_cache(int ranks) const {
  for (const SublayerSpec* sublayer : sublayers()) {
    std::visit(
        [&]<typename Spec>(const Spec& kind) {
          if constexpr (HasCache<Spec>) ranks = kind.usable_ranks(ranks);
        },
        sublayer->body);
  }
  return ranks;
}

std::vector<SublayerSpec> DecoderSpec::sharded_sublayers(Shard shard) const {
  const Shard of_cached{shard.rank, ranks_with_cache(shard.ranks)};
  std::vector<SublayerSpec> parts;
  for (const SublayerSpec* sublayer : sublayers()) {
    std::visit(
        [&]<typename Spec>(const Spec& kind) {
          parts.push_back(
              {sublayer->input_norm, kind.shard(HasCache<Spec> ? of_cached : shard), sublayer->output_norm});
        },
        sublayer->body);
  }
  return parts;
}

}  // namespace tailrace
