#include "engine/worker/step_runner.h"

#include <algorithm>
#include <utility>

#include "engine/worker/routed_experts.h"
#include "engine/worker/staging.h"

namespace tailrace {

StepRunner::StepRunner(RankGroup& group, const Peers& peers)
    : group_(group),
      send_(peers.send),
      send_masks_(peers.send_masks),
      rank_(group.first()),
      device_(rank_.device()),
      capacity_(rank_.capacity()) {
  for (Step& step : steps_) {
    step.input_buffer = device_.allocate_staging(capacity_.input_bytes());
    step.results = device_.allocate_staging(capacity_.result_bytes());
    step.fence = device_.create_fence();
    if (const std::size_t bytes = rank_.route_shape().bytes(capacity_.rows); bytes > 0) {
      step.routes = device_.allocate_staging(bytes);
    }
    if (const ImageEncoder* encoder = rank_.encoder()) {
      step.pixels = device_.allocate_staging(encoder->input_bytes(capacity_.tiles));
    }
  }
  if (group.ranks() > 1) {
    watchdog_ = std::make_unique<Watchdog>(Deadlines::from_environment(group.is_cpu()).step,
                                           [&group](const std::string& reason) { group.abort(reason); });
  }
}

StepRunner::~StepRunner() {
  const Watchdog::Watch watch(watchdog_.get());
  drain(*next().fence);
}

void StepRunner::start_transfers() {
  TransferPlan& plan = next().plan.transfers;
  if (plan.count() == 0 && plan.awaited == 0) return;
  const Watchdog::Watch watch(watchdog_.get());
  const auto shared = std::make_shared<SharedTransfers>(std::exchange(plan, {}));
  for (SharedTransfers::Outcome& outcome : shared->outcomes) transfers_.emplace_back(shared, &outcome);
  group_.send_to_workers(shared);
  rank_.host_cache()->start(shared);
}

std::optional<bool> StepRunner::take_ended_transfer() {
  if (transfers_.empty()) return std::nullopt;
  rank_.host_cache()->poll();
  if (transfers_.front()->ranks_ended < group_.ranks()) return std::nullopt;
  const bool succeeded = !transfers_.front()->failed;
  transfers_.pop_front();
  return succeeded;
}

void StepRunner::launch() {
  const Watchdog::Watch watch(watchdog_.get());
  Step& step = next();
  check_files();
  step.launch_time = std::chrono::steady_clock::now();
  stage_inputs(step, rank_);
  const std::vector<TileTask> tiles = order_tiles(step);

  if (group_.ranks() > 1) share(step.inputs, step.staged);
  if (!tiles.empty()) rank_.encoder()->encode(tiles, step.pixels.get());
  rank_.run_layers(step.inputs, step.staged);
  ++launched_;
}

void StepRunner::draw() {
  const Watchdog::Watch watch(watchdog_.get());
  Step& step = steps_[(launched_ - 1) % steps_.size()];
  const std::span<const std::uint32_t> masks = stage_masks(step, capacity_);
  request_rows(step);
  if (group_.ranks() > 1 && !masks.empty()) {
    if (send_masks_) send_masks_(masks);
    group_.send_to_workers(std::make_shared<const TokenMask>(masks.begin(), masks.end()));
  }
  rank_.run_head(
      step.inputs, step.staged, masks.data(), [&](const HeadPass& pass, const Rows& logits, const std::int32_t* rows) {
        download_rows(logits, pass.first_output, step.logits);
        if (step.hidden_states.empty()) return;
        download_rows(rank_.decoder().hidden_states(rows, pass.outputs), pass.first_output, step.hidden_states);
      });
  download_draft_logits(step);
  download_routes(step, rank_);
  if (const std::size_t results = step.inputs.outputs + step.top_count; results > 0) {
    device_.download(step.results.get(), rank_.results().get(),
                     chosen_offset(step.inputs.sequences) + results * sizeof(TokenLogprob));
  }
  step.fence->record();
}

void StepRunner::share(const StepInputs& inputs, std::span<const std::byte> staged) {
  auto whole = std::make_shared<StepInputs>(inputs);
  whole->inputs.assign(staged.begin(), staged.end());
  if (send_) send_(*whole);
  group_.send_to_workers(whole);
}

std::vector<TileTask> StepRunner::order_tiles(Step& step) {
  step.inputs.tiles.clear();
  std::vector<TileTask> tasks;
  for (const PlannedTile& planned : step.plan.tiles) {
    const auto owner = std::find_if(step.requests.begin(), step.requests.end(),
                                    [&](const auto& request) { return request->id() == planned.request; });
    tasks.push_back({(*owner)->tile(planned.tile), planned.slot});
    step.inputs.tiles.push_back(tasks.back().tile.grid);
  }
  return tasks;
}

void StepRunner::request_rows(Step& step) const {
  int end = 0;
  for (std::size_t index = 0; index < step.requests.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    const RequestState& request = *step.requests[index];
    end += chunk.outputs;
    const auto plan_copy = [&](OutputRows wanted, std::size_t width, std::vector<Step::RowCopy>& copies) {
      if (wanted == OutputRows::none || step.dropped[index]) return;
      const int count = wanted == OutputRows::all ? chunk.outputs : chunk.draw_count();
      if (count > 0) copies.push_back({index, end - count, count, std::vector<float>(count * width)});
    };
    const OutputRows read = request.reads_logits() ? OutputRows::generation : OutputRows::none;
    plan_copy(std::max(request.spec().output_logits, read), capacity_.vocabulary, step.logits);
    plan_copy(request.spec().output_hidden_states, capacity_.hidden_size, step.hidden_states);
  }
}

void StepRunner::download_rows(const Rows& rows, int first_output, std::vector<Step::RowCopy>& copies) {
  for (Step::RowCopy& copy : copies) {
    const int first = std::max(copy.first_output, first_output);
    const int end = std::min(copy.first_output + copy.outputs, first_output + rows.count);
    if (first >= end) continue;
    const Rows part = rows.slice(first - first_output, end - first);
    device_.download(&copy.values[static_cast<std::size_t>(first - copy.first_output) * rows.width], part.data,
                     part.bytes());
  }
}

void StepRunner::download_draft_logits(Step& step) {
  for (std::size_t index = 0; step.inputs.runs_drafter != 0 && index < step.requests.size(); ++index) {
    if (!step.requests[index]->spec().trace_drafts || !step.plan.chunks[index].has_draft_pages) continue;
    const std::size_t width = rank_.drafter()->head_outputs();
    const int drafts = rank_.learned_drafts();
    auto& values =
        step.draft_logits.emplace_back(Step::RowCopy{index, 0, drafts, std::vector<float>(drafts * width)}).values;
    for (int draft = 0; draft < drafts; ++draft) {
      const Rows row = rank_.drafter()->logits_of(static_cast<int>(index), draft);
      device_.download(&values[draft * width], row.data, row.bytes());
    }
  }
}

void StepRunner::hand_over_proposals(Step& step) const {
  const auto* outcomes = at<Slot>(step.results);
  for (Step::RowCopy& copy : step.draft_logits) {
    const Slot& outcome = outcomes[copy.chunk];
    RequestState& request = *step.requests[copy.chunk];
    if (request.finished() || step.dropped[copy.chunk] || outcome.match != kLearnedDrafts) continue;
    const auto drafts = std::span(outcome.tokens).subspan(1, rank_.learned_drafts());
    request.update().proposals.emplace_back(outcome.newest + 1, std::vector(drafts.begin(), drafts.end()));
    move_to_end(request.update().draft_logits, std::move(copy.values));
  }
  step.draft_logits.clear();
}

const StepPlan& StepRunner::collect(const Receiver& receiver) {
  const Watchdog::Watch watch(watchdog_.get());
  Step& step = steps_[collected_ % steps_.size()];
  step.fence->wait();
  check_files();
  ++collected_;
  // A step that was launched ahead began when the one before it ended.
  const auto begun = std::max(step.launch_time, std::exchange(last_end_, std::chrono::steady_clock::now()));
  last_duration_ = last_end_ - begun;
  hand_over_proposals(step);
  const auto* chosen = at<TokenLogprob>(step.results, chosen_offset(step.inputs.sequences));
  const TokenLogprob* top = chosen + step.sample_rows.size();
  const auto* masks = at<std::uint32_t>(step.input_buffer, capacity_.mask_offset());
  const std::size_t mask_width = mask_words(capacity_.vocabulary);
  auto logits = step.logits.begin();
  auto hidden_states = step.hidden_states.begin();
  int next_output = 0;
  for (std::size_t index = 0; index < step.requests.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    RequestState& request = *step.requests[index];
    int output = std::exchange(next_output, next_output + chunk.outputs);
    const bool counts = !request.finished() && !step.dropped[index];
    const std::size_t known = request.update().token_ids.size();
    if (counts) {
      const Slot& outcome = at<Slot>(step.results)[index];
      const int end = chunk.draws() ? outcome.newest : chunk.end();
      const int rejected = chunk.draws() ? chunk.draw_count() - outcome.gained : 0;
      const int kept = chunk.outputs - rejected;
      hand_over_routes(step, rank_.route_shape(), index, end, rejected);
      request.begin_chunk(chunk.start, begun);
      if (chunk.draws()) request.forecast().observe(outcome);
      for (int position = end - kept; position < end && !request.finished(); ++position, ++output) {
        const SampleRow& row = step.sample_rows[output];
        std::span<const float> own_logits;
        if (logits != step.logits.end() && logits->chunk == index && output >= logits->first_output) {
          const std::size_t width = capacity_.vocabulary;
          own_logits = std::span(logits->values).subspan((output - logits->first_output) * width, width);
        }
        const std::uint32_t* mask = row.mask < 0 ? nullptr : masks + row.mask * mask_width;
        request.record(position, chosen[output], std::span(top + row.first_top, row.top_count), own_logits, mask);
      }
    }
    // Rows after the last that was recorded are those of rejected drafts, or follow a stop.
    const auto hand_over = [&](auto& copy, const std::vector<Step::RowCopy>& copies, std::vector<float>& to) {
      if (copy == copies.end() || copy->chunk != index) return;
      copy->values.resize(copy->values.size() / copy->outputs * std::max(output - copy->first_output, 0));
      move_to_end(to, std::move(copy++->values));
    };
    hand_over(logits, step.logits, request.update().logits);
    if (request.spec().output_logits == OutputRows::none) request.update().logits.clear();
    hand_over(hidden_states, step.hidden_states, request.update().hidden_states);
    if (counts) receiver(request, chunk, std::span(request.update().token_ids).subspan(known));
  }
  step.logits.clear();
  step.hidden_states.clear();
  step.chunk_routes.clear();
  step.requests.clear();
  return step.plan;
}

}  // namespace tailrace
