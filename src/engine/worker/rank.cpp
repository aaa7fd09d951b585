#include "engine/worker/rank.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <utility>

#include "device/shortlist.h"

namespace tailrace {
namespace {

/// From this length on, look-up's drafts are right more often than a published drafter's.
constexpr int kOverrulingMatch = 8;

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
      shard_(std::make_unique<ModelShard>(model, *placement.device, *placement.communicator, *loader_)) {}

void Rank::prepare(const Model& model, Reread reread) {
  loader_ = device().create_loader();
  if (weights_) dynamic_cast<ReusingLoader&>(*loader_).reuse(*weights_, reread);
  next_shard_ = std::make_unique<ModelShard>(model, device(), *placement_.communicator, *loader_);
}

void Rank::abandon_load() {
  next_shard_.reset();
  loader_.reset();
}

void Rank::switch_over(bool continues) {
  if (auto* reusing = dynamic_cast<ReusingLoader*>(loader_.get())) weights_ = reusing->take_memory();
  loader_.reset();
  if (!next_shard_) return;
  // The host tier points into the drafter's cache, which a new model's drafter makes anew.
  if (!continues && shard_ && drafter() != nullptr) host_cache_.reset();
  if (continues) next_shard_->continue_from(*shard_);
  is_encoder_allocated_ = continues;
  shard_ = std::move(next_shard_);
}

void Rank::sleep(bool keeps_weights) {
  // That also waits for the device, and forgets its CUDA graphs.
  device().reserve({});
  placement_.communicator->reserve({});
  free_caches();
  shard_.reset();
  if (weights_) weights_->leave_device(keeps_weights);
}

void Rank::free_caches() {
  host_cache_.reset();
  cache_.reset();
  for (Buffer* buffer :
       {&inputs_, &results_, &embeddings_, &states_, &slots_, &page_tokens_, &drafts_, &row_routes_, &page_routes_}) {
    buffer->reset();
  }
}

Rows Rank::embeddings() const {
  Rows rows = shard_->embeddings(capacity());
  rows.data = embeddings_.get();
  return rows;
}

RouteLog Rank::route_log() const {
  return {at<std::uint16_t>(row_routes_), at<std::uint16_t>(page_routes_), route_shape().width()};
}

void Rank::allocate(const SchedulerLimits& limits, bool lookup_overrules) {
  looks_up_ = limits.max_drafts > 0;
  overruling_match_ = lookup_overrules ? kOverrulingMatch : kLongestMatch + 1;
  const StepCapacity& most = capacity_.emplace(shard_->capacity(limits));
  const Needs needs = shard_->needs(most);
  device().reserve(needs);
  placement_.communicator->reserve(shard_->communicator_limits(needs, most.tiles));
  decoder().allocate(placement_, needs);
  if (!inputs_) allocate_caches(limits, needs);
  decoder().log_routes(route_log());
  if (StatePool states = shard_->states(limits.max_drafts); states.state_bytes() > 0) {
    states.memory = states_.get();
    decoder().use_states(states);
  }
  if (drafter() != nullptr) drafter()->allocate(device(), needs, limits.history_pages());
  if (encoder() != nullptr && !std::exchange(is_encoder_allocated_, true)) {
    const Rows table = index() == 0 ? embeddings().slice(most.rows, embeddings().count - most.rows) : Rows{};
    encoder()->allocate(placement_, most.tiles, table);
  }
  if (encoder() != nullptr && index() == 0) decoder().use_deepstack({most.rows, encoder()->deepstack_tables()});
  if (limits.host_pages > 0 && !host_cache_) allocate_host_cache(limits);
}

void Rank::allocate_caches(const SchedulerLimits& limits, const Needs& needs) {
  const StepCapacity& most = capacity();
  free_caches();
  if (shard_->has_heads()) cache_ = device().create_cache(needs.attention, limits.pool_pages());
  if (const std::size_t bytes = shard_->states(limits.max_drafts).state_bytes(); bytes > 0) {
    states_ = device().allocate(bytes * limits.states);
  }
  results_ = device().allocate(most.result_bytes());
  slots_ = device().allocate(most.slot_bytes());
  page_tokens_ = device().allocate(kHistoryPageBytes * limits.history_pages());
  if (route_shape().layers > 0) {
    row_routes_ = device().allocate(route_shape().bytes(most.rows));
    page_routes_ = device().allocate(route_shape().bytes(kPageTokens) * limits.history_pages());
  }
  if (learned_drafts() > 0) drafts_ = device().allocate(most.drafts().bytes());
  if (learned_drafts() > 0 && drafter() == nullptr) {
    no_drafts_ = device().allocate_staging(most.drafts().bytes());
    std::fill_n(no_drafts_.get(), most.drafts().bytes(), std::byte{0});
  }
  if (index() == 0) embeddings_ = device().allocate(embeddings().bytes());
  // Last, since it tells that all are there.
  inputs_ = device().allocate(most.input_bytes());
}

void Rank::allocate_host_cache(const SchedulerLimits& limits) {
  std::vector<HostCache::Content> contents{{PoolKind::history, kHistoryPageBytes, nullptr, page_tokens_.get()}};
  const auto add = [&](PoolKind pool, const KvCache& cache) {
    contents.push_back({pool, shard_->stored_bytes(cache.shape()), &cache});
  };
  if (page_routes_)
    contents.push_back({PoolKind::history, route_shape().bytes(kPageTokens), nullptr, page_routes_.get()});
  if (drafter() != nullptr) add(PoolKind::history, drafter()->cache());
  if (cache_) add(PoolKind::cache, *cache_);
  if (states_) {
    contents.push_back({PoolKind::states, shard_->states(limits.max_drafts).state_bytes(), nullptr, states_.get()});
  }
  host_cache_ = std::make_unique<HostCache>(device(), limits, contents);
}

Batch Rank::batch_of(const StepInputs& step) const {
  const InputLayout layout(step);
  Batch batch{.row_count = step.rows,
              .sequence_count = step.sequences,
              .decode_count = step.decode_count,
              .rows = at<BatchRow>(inputs_),
              .sequences = at<BatchSequence>(inputs_, layout.sequences),
              .pages = at<std::int32_t>(inputs_, layout.pages),
              .page_tokens = at<std::int32_t>(page_tokens_),
              .embeddings = embeddings(),
              .page_columns = capacity().page_columns,
              .decode_width = step.decode_width};
  if (index() == 0 && step.image_rows == 0) batch.embeddings.count = step.embedding_rows;
  return batch;
}

SlotStep Rank::slots_of(const StepInputs& step) const {
  const InputLayout layout(step);
  return {.slots = at<Slot>(slots_),
          .uses = at<SlotUse>(inputs_, layout.slot_uses),
          .outcomes = at<Slot>(results_),
          .rows = at<BatchRow>(inputs_),
          .sequences = at<BatchSequence>(inputs_, layout.sequences),
          .samples = at<SampleRow>(inputs_, layout.sample_rows),
          .chosen = at<TokenLogprob>(results_, chosen_offset(step.sequences)),
          .script = at<std::int32_t>(inputs_, layout.pages),
          .looks_up = looks_up_};
}

// Masks come late, so a step that has any takes two graphs.
bool Rank::fits_in_graph(const StepInputs& step, Part part) const {
  const Communicator& ranks = *placement_.communicator;
  const bool only_decodes = step.decode_count == step.sequences && step.embedding_rows + step.image_rows == 0;
  if (!only_decodes || step.outputs != step.rows || !ranks.fits_in_graphs()) return false;
  if (part == Part::layers) return true;
  return ranks.ranks() == 1 && step.passes.size() == 1 && (part == Part::head || step.mask_words == 0);
}

void Rank::run_graph(const StepInputs& step, std::span<const std::byte> staged, Part part) {
  const bool has_layers = part != Part::head;
  const bool has_head = part != Part::layers;
  const bool has_lora = has_layers && lora_rows(step, staged).span.count > 0;
  const bool has_shortlist = has_head && shortlists(step, staged, step.passes.front());
  std::uint64_t key = 0;
  for (const int count : {step.rows, step.sequences, step.decode_width})
    key = key << 16U | static_cast<unsigned>(count);
  key = key << 5U | (has_layers ? std::bit_width(static_cast<unsigned>(shared_tiles_)) : 0U);
  for (const bool flag : {has_layers, has_head, has_lora, has_shortlist, has_head && step.runs_drafter != 0}) {
    key = key << 1U | (flag ? 1U : 0U);
  }
  device().run_graph(key, [&] {
    if (has_layers) enqueue_layers(step, staged);
    if (has_head) enqueue_head(step, staged, nullptr);
  });
}

LoraRows Rank::lora_rows(const StepInputs& step, std::span<const std::byte> staged) {
  return decoder().lora_rows({reinterpret_cast<const BatchRow*>(staged.data()), static_cast<std::size_t>(step.rows)});
}

bool Rank::shortlists(const StepInputs& step, std::span<const std::byte> staged, const HeadPass& pass) const {
  const auto* samples = reinterpret_cast<const SampleRow*>(staged.data() + InputLayout(step).sample_rows);
  return traits_.shortlists_each_row || shortlist_pays(std::span(samples + pass.first_output, pass.outputs));
}

int Rank::plan_shared_keys(const StepInputs& step, std::span<const std::byte> staged) {
  if (!cache_) return 0;
  const InputLayout layout(step);
  Batch batch = batch_of(step);
  batch.rows = reinterpret_cast<const BatchRow*>(staged.data());
  batch.sequences = reinterpret_cast<const BatchSequence*>(staged.data() + layout.sequences);
  batch.pages = reinterpret_cast<const std::int32_t*>(staged.data() + layout.pages);
  return device().plan_shared_keys(batch, *cache_, decoder().cache_layout().layers);
}

void Rank::run_layers(const StepInputs& step, std::span<const std::byte> staged) {
  device().upload(inputs_.get(), staged.data(), staged.size());
  shared_tiles_ = plan_shared_keys(step, staged);
  if (fits_in_graph(step, Part::whole)) return;
  if (fits_in_graph(step, Part::layers)) return run_graph(step, staged, Part::layers);
  enqueue_layers(step, staged);
}

void Rank::run_head(const StepInputs& step, std::span<const std::byte> staged, const std::uint32_t* masks,
                    const PassReader& reader) {
  if (step.mask_words > 0) {
    device().upload(at<std::uint32_t>(inputs_, capacity().mask_offset()), masks, step.mask_words * sizeof *masks);
  }
  if (!fits_in_graph(step, Part::head)) return enqueue_head(step, staged, reader);
  run_graph(step, staged, fits_in_graph(step, Part::whole) ? Part::whole : Part::head);
  if (!reader) return;
  reader(step.passes.front(), decoder().last_logits(step.outputs),
         at<std::int32_t>(inputs_, InputLayout(step).output_rows));
}

void Rank::enqueue_layers(const StepInputs& step, std::span<const std::byte> staged) {
  Batch batch = batch_of(step);
  batch.shared_tiles = shared_tiles_;
  const Decoder::ReadRows read_rows{at<std::int32_t>(inputs_, InputLayout(step).output_rows), step.outputs};
  device().begin_step(batch, slots_of(step));
  decoder().forward(batch, cache_.get(), lora_rows(step, staged), read_rows);
}

// Every rank samples and looks up, from the same logits, so that each has the tokens for its next step without asking.
void Rank::enqueue_head(const StepInputs& step, std::span<const std::byte> staged, const PassReader& reader) {
  const Batch batch = batch_of(step);
  const InputLayout layout(step);
  const auto* masks = at<std::uint32_t>(inputs_, capacity().mask_offset());
  auto* chosen = at<TokenLogprob>(results_, chosen_offset(step.sequences));
  for (const HeadPass& pass : step.passes) {
    const auto* biases = at<LogitBias>(inputs_, layout.pages);
    if (step.biases.size() <= capacity().biases) {
      biases += pass.first_bias;
    } else if (pass.biases > 0) {
      device().upload(at<LogitBias>(inputs_, layout.biases), &step.biases[pass.first_bias],
                      pass.biases * sizeof(LogitBias));
    }
    const auto* rows = at<std::int32_t>(inputs_, layout.output_rows) + pass.first_output;
    const auto* samples = at<SampleRow>(inputs_, layout.sample_rows) + pass.first_output;
    const Rows logits =
        decoder().logits(rows, pass.outputs, shortlists(step, staged, pass) ? samples : nullptr, masks, batch);
    device().sample(logits, batch, {samples, biases, chosen + pass.first_output, chosen + step.outputs, masks});
    if (reader) reader(pass, logits, rows);
  }
  device().accept(batch, slots_of(step));
  enqueue_drafter(step);
}

// Rank 0 alone drafts, so that all have the same drafts even if their devices round differently.
void Rank::enqueue_drafter(const StepInputs& step) {
  const Batch batch = batch_of(step);
  const SlotStep slots = slots_of(step);
  if (drafter() != nullptr) drafter()->follow(batch, slots);
  if (step.runs_drafter == 0) return;
  const Rows drafts{drafts_.get(), DType::f32, step.sequences, kDraftRowWidth};
  if (drafter() != nullptr) {
    drafter()->propose(batch, slots, drafts);
  } else {
    device().upload(drafts.data, no_drafts_.get(), drafts.bytes());
  }
  placement_.communicator->all_reduce(drafts);
  device().draft_ops().adopt(slots, drafts, learned_drafts(), overruling_match_);
}

}  // namespace tailrace
