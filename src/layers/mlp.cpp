#include "layers/mlp.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "layers/linear.h"

namespace tailrace {
namespace {

/// Whole tiles for a GPU's kernels.
constexpr int kDenseMlpUnit = 64;

class Mlp final : public Sublayer {
 public:
  Mlp(const MlpSpec& spec, Norm norm, const SublayerSetup& setup)
      : activation_type_(setup.activation_type),
        norm_(std::move(norm)),
        gate_up_(spec.gate_up, setup),
        down_(spec.down, setup) {}

  void declare(Needs& needs) const override {
    Arena scratch;
    carve(scratch, needs.rows);
    gate_up_.declare_project(needs, scratch);
    down_.declare_add_to(needs);
  }

  Rows run(StepContext step, const Rows& residual) const override {
    const Rows gated = carve(step.scratch, residual.count);
    gate_up_.project(step, residual, norm_, gated);
    down_.add_to(step, gated, residual);
    return gated;
  }

 private:
  Rows carve(Arena& scratch, int rows) const { return scratch.take_rows(activation_type_, rows, gate_up_.outputs()); }

  DType activation_type_;
  Norm norm_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace

std::vector<int> MlpSpec::feeding_outputs() const {
  std::vector<int> ups(down.inputs());
  std::iota(ups.begin(), ups.end(), down.inputs());
  return ups;
}

MlpSpec MlpSpec::shard_by(int unit, Shard shard) const {
  if (empty() || shard.ranks == 1) return *this;
  const Share own = share_of(down.inputs(), unit, shard);
  if (!gate_up.gated) return {take_outputs(gate_up, {{2 * own.first, 2 * own.count}}), take_inputs(down, own)};
  return {take_outputs(gate_up, {own, {down.inputs() + own.first, own.count}}), take_inputs(down, own)};
}

MlpSpec MlpSpec::shard(Shard shard) const {
  return shard_by(is_quantized(down) ? std::max(down.group_size(), kShardInputUnit) : kDenseMlpUnit, shard);
}

std::unique_ptr<Sublayer> MlpSpec::create(Norm norm, const SublayerSetup& setup) const {
  return std::make_unique<Mlp>(*this, std::move(norm), setup);
}

}  // namespace tailrace
