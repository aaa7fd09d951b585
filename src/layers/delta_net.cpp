#include "layers/delta_net.h"

#include <numeric>
#include <utility>

#include "layers/linear.h"

namespace tailrace {
namespace {

MatrixSource parted_at(MatrixSource source, int inputs) {
  source.input_unit = inputs;
  return source;
}

class DeltaNet final : public Sublayer {
 public:
  DeltaNet(const DeltaNetSpec& spec, Norm input_norm, const SublayerSetup& setup)
      : activation_type_(setup.activation_type),
        heads_(spec.heads),
        input_norm_(std::move(input_norm)),
        qkvz_(spec.qkvz, setup),
        gates_(spec.gates, setup),
        output_(parted_at(spec.output, spec.heads.value_dim), setup),
        filter_(setup.weights.add_vector(spec.filter)),
        a_log_(setup.weights.add_vector(spec.a_log)),
        dt_bias_(setup.weights.add_vector(spec.dt_bias)),
        norm_(add_norm(spec.norm, setup.weights)),
        layer_{.layer = setup.state_layer,
               .first_key_head = spec.first_key_head,
               .all_key_heads = static_cast<int>(spec.a_log.elements()) / spec.heads.group,
               .gates_by_key_head = spec.gates_by_key_head,
               .filter = filter_.get(),
               .a_log = a_log_.get(),
               .dt_bias = dt_bias_.get(),
               .norm = norm_.weight.get(),
               .epsilon = norm_.epsilon} {}

  void declare(Needs& needs) const override {
    needs.delta_net = heads_;
    Arena scratch;
    carve(scratch, needs.rows);
    qkvz_.declare_project(needs, scratch);
    gates_.declare_project(needs, scratch);
    output_.declare_add_to(needs);
  }

  Rows run(StepContext step, const Rows& residual) const override {
    const auto [qkvz, gates, mixed] = carve(step.scratch, residual.count);
    qkvz_.project_with(gates_, step, residual, input_norm_, qkvz, gates);
    step.device.delta_net(qkvz, gates, step.batch, step.states, layer_, mixed);
    output_.add_to(step, mixed, residual);
    return mixed;
  }

 private:
  struct Scratch {
    Rows qkvz;
    Rows gates;
    Rows mixed;
  };

  Scratch carve(Arena& scratch, int rows) const {
    return {scratch.take_rows(activation_type_, rows, qkvz_.outputs()),
            scratch.take_rows(activation_type_, rows, gates_.outputs()),
            scratch.take_rows(activation_type_, rows, heads_.output_width())};
  }

  DType activation_type_;
  DeltaNetShape heads_;
  Norm input_norm_;
  Linear qkvz_;
  Linear gates_;
  Linear output_;
  std::shared_ptr<const Vector> filter_;
  std::shared_ptr<const Vector> a_log_;
  std::shared_ptr<const Vector> dt_bias_;
  Norm norm_;
  DeltaNetLayer layer_;
};

}  // namespace

DeltaNetSpec DeltaNetSpec::shard(Shard shard) const {
  if (shard.ranks == 1) return *this;
  const int values_each = heads.group * heads.value_dim;
  const int unit = is_quantized(output) ? kShardInputUnit / std::gcd(kShardInputUnit, values_each) : 1;
  const Share own = share_of(heads.key_heads, unit, shard);
  const auto columns = [&](int before, int each) { return Share{before + own.first * each, own.count * each}; };
  const int keys = heads.key_heads * heads.key_dim;
  DeltaNetSpec part = *this;
  part.heads.key_heads = own.count;
  part.first_key_head = own.first;
  part.qkvz = take_outputs(qkvz, {columns(0, heads.key_dim), columns(keys, heads.key_dim),
                                  columns(2 * keys, values_each), columns(heads.channels(), values_each)});
  part.output = take_inputs(output, columns(0, values_each));
  return part;
}

std::unique_ptr<Sublayer> DeltaNetSpec::create(Norm input_norm, const SublayerSetup& setup) const {
  return std::make_unique<DeltaNet>(*this, std::move(input_norm), setup);
}

}  // namespace tailrace
