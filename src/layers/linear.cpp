#include "layers/linear.h"

#include "device/adapters.h"
#include "layers/lora.h"

namespace tailrace {

Linear::Linear(const MatrixSource& source, const SublayerSetup& setup)
    : activation_type_(setup.activation_type), matrix_(setup.weights.add_matrix(source, setup.compute_type)) {
  const LoraParts parts = setup.lora.parts_of(source);
  if (!parts.empty()) lora_ = setup.weights.add_lora(parts, setup.compute_type);
}

Linear::LoraBuffers Linear::carve(Arena& scratch, int rows) const {
  return {scratch.take_rows(activation_type_, rows, matrix_->inputs()),
          scratch.take_rows(activation_type_, rows, outputs()),
          matrix_->gated() ? scratch.take_rows(activation_type_, rows, outputs()) : Rows{}};
}

void Linear::declare_project(Needs& needs, Arena scratch) const {
  declare_add_to(needs);
  if (lora_) carve(scratch, needs.rows);
  needs.hold_sublayer(scratch.bytes());
}

void Linear::declare_add_to(Needs& needs) const {
  needs.matrices.push_back({matrix_.get(), needs.rows});
  if (lora_) lora_->declare(needs);
}

void Linear::project(const StepContext& step, const Rows& residual, const Norm& norm, const Rows& output) const {
  const auto project_plainly = [&](RowSpan rows) {
    if (rows.count == 0) return;
    step.device.linear(rows.of(residual), *matrix_, rows.of(output), {.norm = &norm, .may_round_input = true});
  };
  const RowSpan adapted = lora_ ? step.lora_rows : RowSpan{};
  project_plainly({0, adapted.first});
  if (adapted.count > 0) {
    Arena scratch = step.scratch;
    const auto [normed, addend, up_addend] = carve(scratch, adapted.count);
    step.device.normalize(adapted.of(residual), norm, normed);
    step.device.adapter_ops().write_terms(*lora_, normed, addend, up_addend);
    step.device.linear(normed, *matrix_, adapted.of(output),
                       {.addend = addend, .up_addend = up_addend, .may_round_input = true});
  }
  project_plainly({adapted.end(), residual.count - adapted.end()});
}

void Linear::project_with(const Linear& narrow, const StepContext& step, const Rows& residual, const Norm& norm,
                          const Rows& output, const Rows& narrow_output) const {
  if (step.lora_rows.count == 0 || (!lora_ && !narrow.lora_)) {
    step.device.linear_pair(residual, norm, *matrix_, output, *narrow.matrix_, narrow_output);
    return;
  }
  narrow.project(step, residual, norm, narrow_output);
  project(step, residual, norm, output);
}

// LoRA's terms go first where the GEMM keeps the residual: a GPU then fetches the GEMM's weights meanwhile.
void Linear::add_to(const StepContext& step, const Rows& input, const Rows& residual) const {
  const auto add_lora_terms = [&] {
    const RowSpan rows = step.lora_rows;
    if (lora_ && rows.count > 0) step.device.adapter_ops().add_terms(*lora_, rows.of(input), rows.of(residual));
  };
  if (step.keeps_residual) add_lora_terms();
  step.device.linear(input, *matrix_, residual, {.accumulate = step.keeps_residual, .may_round_input = true});
  if (!step.keeps_residual) add_lora_terms();
}

}  // namespace tailrace
