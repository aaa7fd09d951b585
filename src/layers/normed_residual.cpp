#include "layers/normed_residual.h"

#include <algorithm>

#include "device/communicator.h"
#include "device/residual.h"

namespace tailrace {

NormedResidual::NormedResidual(const DecoderSpec& spec, WeightList& weights)
    : hidden_size_(spec.shape.hidden_size), embedding_scale_(spec.embedding_scale) {
  for (const SublayerSpec* sublayer : spec.sublayers()) {
    const OutputNorm& output = sublayer->output_norm.value();
    entries_.push_back({add_norm(output.norm, weights), output.factor, add_norm(output.joint, weights)});
  }
}

NormedResidual::Copies NormedResidual::carve(Arena& arena, int rows) const {
  const bool has_joint =
      std::ranges::any_of(entries_, [](const Entry& entry) { return entry.joint.weight != nullptr; });
  return {arena.take_rows(DType::f32, rows, hidden_size_),
          arena.take_rows(DType::f32, has_joint ? rows : 0, hidden_size_)};
}

NormedResidual::Copies NormedResidual::copies_for(std::size_t next, const Copies& copies, int rows) const {
  return {first_rows(copies[0], next < entries_.size() ? rows : 0),
          first_rows(copies[1], is_joint(next + 1) ? rows : 0)};
}

void NormedResidual::start(const StepContext& step, const Copies& copies, const Rows& residual) const {
  step.device.residual_ops().add_normed(
      residual,
      {.factor = embedding_scale_, .text_rows = step.batch.rows, .copies = copies_for(0, copies, residual.count)},
      residual);
}

void NormedResidual::run(std::size_t index, const Sublayer& sublayer, StepContext step, const Copies& copies,
                         const Rows& residual) const {
  const Rows term = first_rows(copies[is_joint(index) ? 1 : 0], residual.count);
  step.keeps_residual = false;
  sublayer.run(step, term);
  step.extras.communicator->all_reduce(term);
  if (is_joint(index + 1)) return;

  const Entry& entry = entries_[index];
  NormedSum how{.norm = &entry.norm,
                .base = residual,
                .factor = entry.factor,
                .copies = copies_for(index + 1, copies, residual.count)};
  if (is_joint(index)) {
    how.norm = &entry.joint;
    how.term_norm = &entry.norm;
    how.other = first_rows(copies[0], residual.count);
    how.other_norm = &entries_[index - 1].norm;
  }
  step.device.residual_ops().add_normed(term, how, residual);
}

}  // namespace tailrace
