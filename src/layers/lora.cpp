#include "layers/lora.h"

#include <algorithm>
#include <string>

#include "layers/activations.h"
#include "layers/lora_spec.h"

namespace tailrace {
namespace {

/// A part is a run of slices of one stored matrix, and each adapter's pair for that matrix is sliced alike.
LoraParts parts_of(const MatrixSource& matrix, const LoraSpec& spec) {
  LoraParts parts;
  std::string previous;
  for (const MatrixSlice& slice : matrix.slices) {
    const std::string module = module_name(*slice.stored);
    if (parts.empty() || module != previous) parts.push_back({0, std::vector<LoraTerm>(spec.adapters.size())});
    previous = module;
    parts.back().outputs += slice.outputs;
    for (std::size_t adapter = 0; adapter < spec.adapters.size(); ++adapter) {
      const auto found = spec.adapters[adapter].pairs.find(module);
      if (found == spec.adapters[adapter].pairs.end()) continue;
      const LoraPair& pair = found->second;
      LoraTerm& term = parts.back().terms[adapter];
      term.reduce = {.slices = {{pair.reduce, 0, pair.reduce->outputs}},
                     .first_input = matrix.first_input,
                     .input_count = matrix.input_count};
      term.expand.slices.push_back({pair.expand, slice.first_output, slice.outputs});
      term.scale = pair.scale;
    }
  }
  return parts;
}

bool has_terms(const LoraPart& part) {
  return std::ranges::any_of(part.terms, [](const LoraTerm& term) { return term.rank() > 0; });
}

}  // namespace

void LoraProduct::linear(const Rows& residual, const Norm& norm, const Matrix& matrix, const Rows& output) const {
  Device& device = bench_->placement.device();
  const Rows normed = first_rows(bench_->normed, residual.count);
  device.normalize(residual, norm, normed);
  LinearOptions options{.addend = view(bench_->addend, output.count, output.width), .may_round_input = true};
  if (matrix.gated()) options.up_addend = view(bench_->up_addend, output.count, output.width);
  bench_->ops->write_terms(number_, normed, options.addend, options.up_addend);
  device.linear(normed, matrix, output, options);
}

// The terms go first where the product keeps the residual: a card then fetches the product's weights meanwhile.
void LoraProduct::begin_term(const Rows& input, const Matrix& matrix, const Rows& residual) const {
  const bool keeps_residual = bench_->placement.rank() == 0;
  if (keeps_residual) bench_->ops->add_terms(number_, input, residual);
  bench_->placement.begin_term(input, matrix, residual);
  if (!keeps_residual) bench_->ops->add_terms(number_, input, residual);
}

Loras::Loras(const DecoderSpec& part, const Placement& placement, WeightLoader& loader)
    : bench_{placement, placement.device().create_adapter_ops()} {
  for (Rows* rows : bench_.scratch()) rows->type = placement.device().activation_type(part.compute_type);
  for (const LayerSpec& spec : part.layers) {
    const LoraLayer& layer = layers_.emplace_back(
        LoraLayer{add_product(spec.attention.qkv, part, loader), add_product(spec.attention.output, part, loader),
                  add_product(spec.mlp.gate_up, part, loader), add_product(spec.mlp.down, part, loader)});
    const int qkv_width = layer.qkv != nullptr ? spec.attention.qkv.stacked_outputs() : 0;
    const int mlp_width = layer.gate_up != nullptr ? spec.mlp.gate_up.stacked_outputs() / 2 : 0;
    bench_.addend.width = std::max({bench_.addend.width, qkv_width, mlp_width});
    bench_.up_addend.width = std::max(bench_.up_addend.width, mlp_width);
  }
  bench_.normed.width = part.shape.width;
}

const LoraProduct* Loras::add_product(const MatrixSource& matrix, const DecoderSpec& part, WeightLoader& loader) {
  const LoraParts parts = parts_of(matrix, *part.lora);
  if (std::ranges::none_of(parts, has_terms)) return nullptr;
  return &products_.emplace_back(bench_, bench_.ops->add_product(parts, part.compute_type, loader));
}

LoraBench Loras::unplaced_bench(int rows) const {
  LoraBench bench = bench_;
  for (Rows* scratch : bench.scratch()) scratch->count = rows;
  return bench;
}

std::size_t Loras::scratch_bytes(int rows) const {
  return bytes_together(unplaced_bench(rows).scratch()) + bench_.ops->workspace_bytes(rows);
}

void Loras::allocate(int rows) {
  bench_ = unplaced_bench(rows);
  memory_ = allocate_together(bench_.placement.device(), bench_.scratch());
  bench_.ops->reserve(rows);
}

void Loras::plan(const Batch& batch) const {
  if (!products_.empty()) bench_.ops->plan(batch.rows, batch.row_count);
}

}  // namespace tailrace
