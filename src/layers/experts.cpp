#include "layers/experts.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace tailrace {
namespace {

/// Whole groups and blocks in every format.
constexpr int kExpertUnit = 128;

/// Sharding every expert loads the ranks evenly whatever the routing. Whole experts suit those too narrow to divide
/// nearly evenly, and those under `desc_act`, whose parts would differ in size.
bool shards_each_expert(const ExpertsSpec& spec, int ranks) {
  return std::ranges::all_of(spec.downs, [&](const MatrixSource& down) {
    return (down.inputs() % (kExpertUnit * ranks) == 0 || down.inputs() >= 4 * kExpertUnit * ranks) &&
           !down.slices.front().stored->input_groups;
  });
}

bool are_alike(const MatrixSource& one, const MatrixSource& other) {
  const auto kind_of = [](const MatrixSource& source) {
    const StoredMatrix& stored = *source.slices.front().stored;
    return std::tuple(stored.format, source.stacked_outputs(), source.inputs(), source.group_size(),
                      stored.bias.has_value(), source.gated, source.gating);
  };
  const auto is_scattered = [](const MatrixSlice& slice) { return slice.stored->input_groups != nullptr; };
  return kind_of(one) == kind_of(other) && std::ranges::none_of(one.slices, is_scattered) &&
         std::ranges::none_of(other.slices, is_scattered);
}

/// A shared expert that is like the others can go with them, and needs no GEMMs of its own.
ExpertsSpec with_shared_joined(ExpertsSpec spec) {
  if (spec.shared.empty() || spec.bank >= 0 || std::ssize(spec.downs) != spec.routing.experts ||
      spec.routing.chosen == kMaxChosenExperts || !are_alike(spec.shared.gate_up, spec.gate_ups.front()) ||
      !are_alike(spec.shared.down, spec.downs.front())) {
    return spec;
  }
  spec.routing.has_shared = true;
  spec.gate_ups.push_back(spec.shared.gate_up);
  spec.downs.push_back(spec.shared.down);
  spec.shared = {};
  return spec;
}

class Experts final : public Sublayer {
 public:
  Experts(const ExpertsSpec& spec, Norm norm, const SublayerSetup& setup)
      : activation_type_(setup.activation_type),
        batch_invariant_(setup.batch_invariant),
        layer_(setup.layer),
        norm_(std::move(norm)),
        router_norm_(spec.router_norm ? add_norm(spec.router_norm, setup.weights) : norm_),
        router_(setup.weights.add_matrix(spec.router, setup.compute_type)),
        set_{spec.routing,
             router_->inputs(),
             spec.first,
             {},
             {},
             add_if_stored(spec.choice_biases, setup.weights),
             add_if_stored(spec.expert_scales, setup.weights)} {
    const bool is_banked = spec.bank >= 0 && setup.banks != nullptr;
    const ExpertSet* first = is_banked ? setup.banks->try_emplace(spec.bank, &set_).first->second : &set_;
    set_.gate_ups = first == &set_ ? setup.weights.add_experts(spec.gate_ups, setup.compute_type) : first->gate_ups;
    set_.downs = first == &set_ ? setup.weights.add_experts(spec.downs, setup.compute_type) : first->downs;
    if (spec.shared.empty()) return;
    shared_gate_up_ = setup.weights.add_matrix(spec.shared.gate_up, setup.compute_type);
    shared_down_ = setup.weights.add_matrix(spec.shared.down, setup.compute_type);
  }

  void declare(Needs& needs) const override {
    needs.experts.push_back(&set_);
    const auto use = [&](const std::shared_ptr<const Matrix>& matrix) {
      if (matrix) needs.matrices.push_back({matrix.get(), needs.rows});
    };
    for (const auto& matrix : {router_, shared_gate_up_, shared_down_}) use(matrix);
    // The first stands for all.
    if (set_.held() > 0) {
      use(set_.gate_ups.front());
      use(set_.downs.front());
    }
    Arena scratch;
    carve(scratch, needs.rows);
    needs.hold_sublayer(scratch.bytes());
  }

  Rows run(StepContext step, const Rows& residual) const override {
    const auto [scores, shared_gated, shared_term] = carve(step.scratch, residual.count);
    if (shared_down_) {
      step.device.linear(residual, *shared_gate_up_, shared_gated, {.norm = &norm_, .may_round_input = true});
      step.device.linear(shared_gated, *shared_down_, shared_term, {.may_round_input = true});
    }
    step.device.linear(residual, *router_, scores, {.norm = &router_norm_});
    step.device.expert_ops().mix(residual, set_, {&norm_, scores, shared_term, step.keeps_residual, batch_invariant_});
    if (const RouteLog& log = step.extras.route_log; log.rows != nullptr) {
      step.device.expert_ops().log_routes(step.batch, set_, scores, log, layer_ * set_.routing.chosen);
    }
    return {};
  }

 private:
  struct Buffers {
    Rows scores;
    Rows shared_gated = {};
    Rows shared_term = {};
  };

  Buffers carve(Arena& scratch, int rows) const {
    const Rows scores = scratch.take_rows(DType::f32, rows, router_->outputs());
    if (!shared_down_) return {scores};
    return {scores, scratch.take_rows(activation_type_, rows, shared_down_->inputs()),
            scratch.take_rows(DType::f32, rows, set_.hidden_size)};
  }

  DType activation_type_;
  bool batch_invariant_;
  int layer_;
  Norm norm_;
  Norm router_norm_;
  std::shared_ptr<const Matrix> router_;
  ExpertSet set_;
  // Null without a shared expert, or a share of it.
  std::shared_ptr<const Matrix> shared_gate_up_;
  std::shared_ptr<const Matrix> shared_down_;
};

}  // namespace

std::vector<int> ExpertsSpec::settings() const {
  return {routing.experts, routing.chosen,      routing.renormalized ? 1 : 0,     routing.sigmoid ? 1 : 0,
          routing.groups,  routing.kept_groups, std::bit_cast<int>(routing.scale)};
}

ExpertsSpec ExpertsSpec::shard(Shard shard) const {
  const bool shards_each = !stay_whole && shards_each_expert(*this, shard.ranks);
  const Share own = shards_each ? Share{0, routing.experts} : share_of(routing.experts, 1, shard);
  ExpertsSpec part{routing,       router,     shared.shard_by(kExpertUnit, shard), own.first, {}, {}, choice_biases,
                   expert_scales, router_norm};
  part.bank = bank;
  for (int index = own.first; index < own.end(); ++index) {
    MlpSpec expert = MlpSpec{gate_ups[index], downs[index]}.shard_by(kExpertUnit, shards_each ? shard : Shard{});
    part.gate_ups.push_back(std::move(expert.gate_up));
    part.downs.push_back(std::move(expert.down));
  }
  return part;
}

std::unique_ptr<Sublayer> ExpertsSpec::create(Norm norm, const SublayerSetup& setup) const {
  return std::make_unique<Experts>(with_shared_joined(*this), std::move(norm), setup);
}

}  // namespace tailrace
