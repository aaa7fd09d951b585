#include "engine/rank.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "device/shortlist.h"

namespace tailrace {
namespace {

constexpr std::size_t kPageTokenBytes = kPageTokens * sizeof(std::int32_t);
/// Steps with adapters are recorded apart, so that the others do not pay for them.
constexpr std::uint64_t kLoraReplayKeys = std::uint64_t{1} << 32U;

DecoderLimits decoder_limits(const StepCapacity& most) { return {most.rows, most.logit_rows}; }

std::size_t slot_bytes(const StepCapacity& most) { return round_up(most.sequences * sizeof(std::int32_t), 16); }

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
      shape_(model.decoder.shape),
      context_limit_(model.context_limit),
      images_(model.vision ? model.vision->layout() : ImageLayout{}),
      loader_(placement.device().create_loader()),
      decoder_(model.decoder, placement, *loader_) {
  if (model.vision) encoder_ = create_image_encoder(*model.vision, placement, *loader_);
}

StepLimits Rank::step_limits(const StepCapacity& most) const {
  std::vector<MatrixUse> matrices = decoder_.matrix_uses(decoder_limits(most));
  if (most.tiles.batch > 0) encoder_->list_matrices(most.tiles, matrices);
  return {.rows = most.rows,
          .sequences = most.sequences,
          .sample_rows = most.logit_rows,
          .vocabulary = most.vocabulary,
          .attention = decoder_.attention_shape(),
          .matrices = std::move(matrices)};
}

CommunicatorLimits Rank::communicator_limits(const StepCapacity& most) const {
  CommunicatorLimits limits = decoder_.communicator_limits(decoder_limits(most));
  if (most.tiles.batch > 0) limits.passed_values = encoder_->passed_values(most.tiles);
  return limits;
}

Rows Rank::unplaced_embeddings(const StepCapacity& most) const {
  const int table_rows = most.tiles.slots > 0 ? kSeparatorRows + most.tiles.slots * most.tiles.rows : 0;
  return {nullptr, DType::f32, index() == 0 ? most.rows + table_rows : 0, most.width};
}

Rows Rank::embeddings() const {
  Rows rows = unplaced_embeddings(capacity());
  rows.data = embeddings_.get();
  return rows;
}

std::size_t Rank::step_bytes(const StepCapacity& most) const {
  return most.input_bytes() + most.result_bytes() + unplaced_embeddings(most).bytes() + slot_bytes(most) +
         decoder_.activation_bytes(decoder_limits(most)) +
         (most.tiles.batch > 0 ? encoder_->activation_bytes(most.tiles) : 0) +
         device().workspace_bytes(step_limits(most)) +
         placement_.communicator().scratch_bytes(communicator_limits(most));
}

MemoryFacts Rank::facts(bool is_cpu) const {
  return {.device = device().description(),
          .is_cpu = is_cpu,
          .free_bytes = device().free_bytes(),
          .weight_bytes = loader_->device_bytes(),
          .page_bytes = (has_heads() ? device().page_bytes(decoder_.attention_shape()) : 0) + kPageTokenBytes,
          .context_limit = context_limit_,
          .step_bytes =
              [this](const SchedulerLimits& limits, int session_len) {
                return step_bytes({device(), shape_, limits, session_len});
              },
          .tower_tokens = encoder_ ? encoder_->tokens() : 0,
          .images = images_};
}

void Rank::allocate(const MemoryPlan& plan) {
  loader_.reset();
  const StepCapacity& most = capacity_.emplace(device(), shape_, plan.limits, plan.session_len);
  device().reserve(step_limits(most));
  placement_.communicator().reserve(communicator_limits(most));
  decoder_.allocate(decoder_limits(most));
  if (has_heads()) cache_ = device().create_cache(decoder_.attention_shape(), plan.limits.pages);
  inputs_ = device().allocate(most.input_bytes());
  results_ = device().allocate(most.result_bytes());
  slot_tokens_ = device().allocate(slot_bytes(most));
  page_tokens_ = device().allocate(kPageTokenBytes * plan.limits.pages);
  Rows table;
  if (index() == 0) {
    embeddings_ = device().allocate(embeddings().bytes());
    table = embeddings().slice(most.rows, embeddings().count - most.rows);
  }
  if (encoder_) encoder_->allocate(most.tiles, table);
}

Batch Rank::batch_of(const StepOrder& order) const {
  const InputLayout layout(order);
  Batch batch{.row_count = order.rows,
              .sequence_count = order.sequences,
              .decode_count = order.decode_count,
              .rows = at<BatchRow>(inputs_),
              .sequences = at<BatchSequence>(inputs_, layout.sequences),
              .pages = at<std::int32_t>(inputs_, layout.pages),
              .slot_tokens = at<std::int32_t>(slot_tokens_),
              .page_tokens = at<std::int32_t>(page_tokens_),
              .embeddings = embeddings()};
  if (index() == 0 && order.image_rows.count == 0) batch.embeddings.count = order.embedding_rows;
  return batch;
}

void Rank::run_layers(const StepOrder& order, std::span<const std::byte> staged) {
  const InputLayout layout(order);
  const Batch batch = batch_of(order);
  device().upload(inputs_.get(), staged.data(), staged.size());

  const bool has_lora_rows =
      decoder_.names_a_lora({reinterpret_cast<const BatchRow*>(staged.data()), static_cast<std::size_t>(order.rows)});
  const bool is_plain_decode = order.rows == order.sequences && order.embedding_rows + order.image_rows.count == 0;
  if (is_plain_decode && placement_.communicator().is_replayable()) {
    device().replay(order.sequences + (has_lora_rows ? kLoraReplayKeys : 0),
                    [&] { decoder_.forward(batch, cache_.get(), {}, {}, has_lora_rows); });
  } else {
    // A CPU's rows have the same bits in any company, so it can leave out those that nothing reads.
    std::optional<std::span<const std::int32_t>> read_rows;
    if (!device().is_asynchronous()) read_rows.emplace(at<std::int32_t>(inputs_, layout.output_rows), order.outputs);
    decoder_.forward(batch, cache_.get(), order.image_rows, read_rows, has_lora_rows);
  }
}

// Every rank samples, from the same logits, so that each has the tokens for its next step without asking.
void Rank::run_head(const StepOrder& order, std::span<const std::byte> staged, const std::uint32_t* masks,
                    const PassReader& reader) {
  const Batch batch = batch_of(order);
  auto* device_masks = at<std::uint32_t>(inputs_, capacity().mask_offset());
  if (order.mask_words > 0) device().upload(device_masks, masks, order.mask_words * sizeof(std::uint32_t));
  const InputLayout layout(order);
  for (const HeadPass& pass : order.passes) {
    auto* biases = at<LogitBias>(inputs_, layout.biases);
    if (order.biases.size() <= capacity().biases) {
      biases += pass.first_bias;
    } else if (pass.biases > 0) {
      device().upload(biases, &order.biases[pass.first_bias], pass.biases * sizeof(LogitBias));
    }
    const auto* rows = at<std::int32_t>(inputs_, layout.output_rows) + pass.first_output;
    const auto* samples = at<SampleRow>(inputs_, layout.sample_rows) + pass.first_output;
    // A card's shortlist pays only if it serves every row.
    const std::span staged_samples(
        reinterpret_cast<const SampleRow*>(staged.data() + layout.sample_rows) + pass.first_output, pass.outputs);
    const bool may_shortlist = !device().is_asynchronous() || shortlist_pays(staged_samples);
    const Rows logits = decoder_.logits(rows, pass.outputs, may_shortlist ? samples : nullptr, device_masks);
    device().sample(logits, batch,
                    {.rows = samples,
                     .biases = biases,
                     .chosen = at<TokenLogprob>(results_) + pass.first_output,
                     .top_logprobs = at<TokenLogprob>(results_) + order.outputs,
                     .masks = device_masks});
    if (reader) reader(pass, logits, rows);
  }
}

}  // namespace tailrace
