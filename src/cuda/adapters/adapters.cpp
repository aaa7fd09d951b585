#include "cuda/adapters/adapters.h"

#include <cstddef>

#include "cuda/adapters/kernels.h"

namespace tailrace::cuda {
namespace {

LoraWeights locate(const GpuLoraSet& set, const GpuLoraSet::Term& term) {
  if (term.rank == 0) return {};
  return {packed_of(*set.lora_a).weights + term.first_rank * set.shape.inputs * size_of(set.shape.compute_type),
          packed_of(*term.lora_b).weights, term.rank, term.scale};
}

}  // namespace

void GpuAdapters::use_scratch(const LoraScratch& scratch, const Needs& needs) {
  scratch_ = scratch;
  slots_ = 0;
  shapes_.clear();
  std::vector<LoraWeights> weights;
  for (const LoraSet* each : needs.loras) {
    const auto& set = static_cast<const GpuLoraSet&>(*each);
    if (!set.lora_a) continue;
    slots_ = set.slots;
    LoraShape& shape = shapes_[each] = set.shape;
    shape.tag = shapes_.size();
    shape.terms = scratch.weights + weights.size();
    for (const GpuLoraSet::Term& term : set.terms) weights.push_back(locate(set, term));
  }
  if (weights.empty()) return;
  queue_.copy(scratch.weights, weights.data(), weights.size() * sizeof(LoraWeights));
  check(cudaStreamSynchronize(queue_.stream()), "listing the adapters");
}

void GpuAdapters::plan(const BatchRow* rows, int count, std::span<const RowSpan> image_runs) {
  image_runs_.assign(image_runs.begin(), image_runs.end());
  if (count == 0 || slots_ == 0) return;
  queue_.select();
  scratch_.plan.tile_count = most_lora_tiles(count, slots_);
  sort_into_tiles(queue_.launcher(), rows, count, scratch_.plan);
}

void GpuAdapters::write_terms(const LoraSet& set, const Rows& input, const Rows& addend, const Rows& up_addend) {
  if (input.count == 0) return;
  queue_.select();
  const auto shape = shapes_.find(&set);
  if (shape != shapes_.end()) adapt(shape->second, input, addend, up_addend);
  const Rows* output = &addend;
  for (const GpuLoraSet::ImageTerm& term : static_cast<const GpuLoraSet&>(set).image_terms) {
    if (shape == shapes_.end()) clear_other_rows(*output);
    apply(term, input, *output);
    output = &up_addend;
  }
}

void GpuAdapters::add_terms(const LoraSet& set, const Rows& input, const Rows& residual) {
  if (input.count == 0) return;
  queue_.select();
  if (const auto shape = shapes_.find(&set); shape != shapes_.end()) adapt(shape->second, input, residual, {});
  for (const auto& term : static_cast<const GpuLoraSet&>(set).image_terms) apply(term, input, residual);
}

void GpuAdapters::adapt(const LoraShape& shape, const Rows& input, const Rows& output, const Rows& further_output) {
  adapt_tiles(queue_.launcher(), scratch_.plan, shape, input, output, further_output);
  linear_.start_next_on(scratch_.plan.input_signal(shape.tag));
}

void GpuAdapters::clear_other_rows(const Rows& rows) {
  int first = 0;
  const auto clear_up_to = [&](int end) {
    const Rows gap = rows.slice(first, end - first);
    if (gap.count > 0) check(cudaMemsetAsync(gap.data, 0, gap.bytes(), queue_.stream()), "clearing LoRA's terms");
  };
  for (const RowSpan& run : image_runs_) {
    clear_up_to(run.first);
    first = run.end();
  }
  clear_up_to(rows.count);
}

// Adds to an f32 `output`, and overwrites any other.
void GpuAdapters::apply(const GpuLoraSet::ImageTerm& term, const Rows& input, const Rows& output) {
  for (const RowSpan& run : image_runs_) {
    const Rows low_rank{scratch_.low_rank, input.type, run.count, term.lora_a->outputs()};
    linear_.run(run.of(input), packed_of(*term.lora_a), low_rank, {.output_scale = term.scales.get()});
    linear_.run(low_rank, packed_of(*term.lora_b), run.of(output), {.accumulate = output.type == DType::f32});
  }
}

}  // namespace tailrace::cuda
