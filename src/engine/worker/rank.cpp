#include "engine/worker/rank.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "device/shortlist.h"

namespace tailrace {
namespace {

/// Steps with adapters have CUDA graphs of their own, so that the others do not pay for them.
constexpr std::uint64_t kLoraGraphKeys = std::uint64_t{1} << 32U;

}  // namespace

void drain(Fence& fence) {
  try {
    fence.record();
    fence.wait();
  } catch (const std::exception&) {
    // A device that has failed no longer touches the steps' memory, which is all that the wait was for.
  }
}

Rank::Rank(const Model& model, const Placement& placement)
    : placement_(placement),
      traits_(placement.device->traits()),
      loader_(placement.device->create_loader()),
      shard_(model, *placement.device, *placement.communicator, *loader_) {}

Rows Rank::embeddings() const {
  Rows rows = shard_.embeddings(capacity());
  rows.data = embeddings_.get();
  return rows;
}

void Rank::allocate(const SchedulerLimits& limits) {
  loader_.reset();
  const StepCapacity& most = capacity_.emplace(shard_.capacity(limits));
  const Needs needs = shard_.needs(most);
  device().reserve(needs);
  placement_.communicator->reserve(shard_.communicator_limits(needs, most.tiles));
  decoder().allocate(placement_, needs);
  if (shard_.has_heads()) cache_ = device().create_cache(needs.attention, limits.pool_pages());
  inputs_ = device().allocate(most.input_bytes());
  results_ = device().allocate(most.result_bytes());
  slot_tokens_ = device().allocate(most.slot_bytes());
  page_tokens_ = device().allocate(kHistoryPageBytes * limits.history_pages());
  Rows table;
  if (index() == 0) {
    embeddings_ = device().allocate(embeddings().bytes());
    table = embeddings().slice(most.rows, embeddings().count - most.rows);
  }
  if (encoder() != nullptr) encoder()->allocate(placement_, most.tiles, table);
}

Batch Rank::batch_of(const StepInputs& step) const {
  const InputLayout layout(step);
  Batch batch{.row_count = step.rows,
              .sequence_count = step.sequences,
              .decode_count = step.decode_count,
              .rows = at<BatchRow>(inputs_),
              .sequences = at<BatchSequence>(inputs_, layout.sequences),
              .pages = at<std::int32_t>(inputs_, layout.pages),
              .slot_tokens = at<std::int32_t>(slot_tokens_),
              .page_tokens = at<std::int32_t>(page_tokens_),
              .embeddings = embeddings(),
              .page_columns = capacity().page_columns};
  if (index() == 0 && step.image_rows == 0) batch.embeddings.count = step.embedding_rows;
  return batch;
}

void Rank::run_layers(const StepInputs& step, std::span<const std::byte> staged) {
  const InputLayout layout(step);
  const Batch batch = batch_of(step);
  device().upload(inputs_.get(), staged.data(), staged.size());

  const LoraRows lora =
      decoder().lora_rows({reinterpret_cast<const BatchRow*>(staged.data()), static_cast<std::size_t>(step.rows)});
  const bool is_plain_decode = step.rows == step.sequences && step.embedding_rows + step.image_rows == 0;
  if (is_plain_decode && placement_.communicator->fits_in_graphs()) {
    device().run_graph(step.sequences + (lora.span.count > 0 ? kLoraGraphKeys : 0),
                       [&] { decoder().forward(batch, cache_.get(), lora); });
    return;
  }
  std::optional<std::span<const std::int32_t>> read_rows;
  if (traits_.isolates_rows) {
    read_rows.emplace(reinterpret_cast<const std::int32_t*>(staged.data() + layout.output_rows), step.outputs);
  }
  decoder().forward(batch, cache_.get(), lora, read_rows);
}

// Every rank samples, from the same logits, so that each has the tokens for its next step without asking.
void Rank::run_head(const StepInputs& step, std::span<const std::byte> staged, const std::uint32_t* masks,
                    const PassReader& reader) {
  const Batch batch = batch_of(step);
  auto* device_masks = at<std::uint32_t>(inputs_, capacity().mask_offset());
  if (step.mask_words > 0) device().upload(device_masks, masks, step.mask_words * sizeof(std::uint32_t));
  const InputLayout layout(step);
  for (const HeadPass& pass : step.passes) {
    auto* biases = at<LogitBias>(inputs_, layout.biases);
    if (step.biases.size() <= capacity().biases) {
      biases += pass.first_bias;
    } else if (pass.biases > 0) {
      device().upload(biases, &step.biases[pass.first_bias], pass.biases * sizeof(LogitBias));
    }
    const auto* rows = at<std::int32_t>(inputs_, layout.output_rows) + pass.first_output;
    const auto* samples = at<SampleRow>(inputs_, layout.sample_rows) + pass.first_output;
    const std::span staged_samples(
        reinterpret_cast<const SampleRow*>(staged.data() + layout.sample_rows) + pass.first_output, pass.outputs);
    const bool may_shortlist = traits_.shortlists_each_row || shortlist_pays(staged_samples);
    const Rows logits = decoder().logits(rows, pass.outputs, may_shortlist ? samples : nullptr, device_masks);
    device().sample(logits, batch,
                    {.rows = samples,
                     .biases = biases,
                     .chosen = at<TokenLogprob>(results_) + pass.first_output,
                     .top_logprobs = at<TokenLogprob>(results_) + step.outputs,
                     .masks = device_masks});
    if (reader) reader(pass, logits, rows);
  }
}

}  // namespace tailrace
