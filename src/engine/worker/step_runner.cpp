#include "engine/worker/step_runner.h"

#include <algorithm>
#include <utility>

namespace tailrace {

bool Step::lacks_mask(std::size_t chunk) const {
  return plan.chunks[chunk].draws() && !requests[chunk]->finished() &&
         requests[chunk]->lacks_mask(plan.chunks[chunk].end() - 1);
}

int Step::lacking_masks() const {
  int count = 0;
  for (std::size_t chunk = 0; inputs_.mask_words > 0 && chunk < requests.size(); ++chunk)
    count += lacks_mask(chunk) ? 1 : 0;
  return count;
}

StepRunner::StepRunner(RankGroup& group, const Peers& peers)
    : group_(group),
      send_(peers.send),
      send_masks_(peers.send_masks),
      rank_(group.first()),
      device_(rank_.device()),
      capacity_(rank_.capacity()) {
  for (Step& step : steps_) {
    step.input_buffer_ = device_.allocate_staging(capacity_.input_bytes());
    step.results_ = device_.allocate_staging(capacity_.result_bytes());
    step.fence_ = device_.create_fence();
    if (const ImageEncoder* encoder = rank_.encoder()) {
      step.pixels_ = device_.allocate_staging(encoder->input_bytes(capacity_.tiles));
    }
  }
  if (group.ranks() > 1) {
    watchdog_ = std::make_unique<Watchdog>(Deadlines::from_environment(group.is_cpu()).step,
                                           [&group](const std::string& reason) { group.abort(reason); });
  }
}

StepRunner::~StepRunner() {
  const Watchdog::Watch watch(watchdog_.get());
  drain(*next().fence_);
}

void StepRunner::launch() {
  const Watchdog::Watch watch(watchdog_.get());
  Step& step = next();
  check_files();
  step.launch_time_ = std::chrono::steady_clock::now();
  StepInputs& inputs = step.inputs_;
  size_order(step);
  const InputLayout layout(inputs);
  stage_batch(step, layout);
  inputs.image_rows = stage_image_rows(step);
  step.sample_rows_ = {at<SampleRow>(step.input_buffer_, layout.sample_rows), static_cast<std::size_t>(inputs.outputs)};
  step.result_count_ = inputs.outputs + stage_sampling(step, layout);
  const std::size_t staged_biases = inputs.biases.size() <= capacity_.biases ? inputs.biases.size() : 0;
  std::copy_n(inputs.biases.begin(), staged_biases, at<LogitBias>(step.input_buffer_, layout.biases));
  step.staged_ = {step.input_buffer_.get(), layout.biases + staged_biases * sizeof(LogitBias)};
  const std::vector<TileTask> tiles = order_tiles(step);

  if (group_.ranks() > 1) share(inputs, step.staged_);
  if (!tiles.empty()) rank_.encoder()->encode(tiles, step.pixels_.get());
  rank_.run_layers(inputs, step.staged_);
  ++launched_;
}

void StepRunner::draw() {
  const Watchdog::Watch watch(watchdog_.get());
  Step& step = steps_[(launched_ - 1) % steps_.size()];
  const std::span<const std::uint32_t> masks = stage_masks(step);
  request_rows(step);
  if (group_.ranks() > 1 && !masks.empty()) {
    if (send_masks_) send_masks_(masks);
    group_.send_to_workers(std::make_shared<const TokenMask>(masks.begin(), masks.end()));
  }
  rank_.run_head(step.inputs_, step.staged_, masks.data(),
                 [&](const HeadPass& pass, const Rows& logits, const std::int32_t* rows) {
                   download_rows(logits, pass.first_output, step.logits_);
                   if (step.hidden_states_.empty()) return;
                   download_rows(rank_.decoder().hidden_states(rows, pass.outputs), pass.first_output,
                                 step.hidden_states_);
                 });
  if (step.result_count_ > 0)
    device_.download(step.results_.get(), rank_.results().get(), step.result_count_ * sizeof(TokenLogprob));
  step.fence_->record();
}

// Sets the counts that decide the layout of the inputs.
void StepRunner::size_order(Step& step) const {
  const StepPlan& plan = step.plan;
  StepInputs& inputs = step.inputs_;
  const int chunks = static_cast<int>(plan.chunks.size());
  const bool decode_only = plan.tokens.size() == plan.chunks.size();
  inputs.sequences = decode_only ? device_.padded_decode_count(chunks) : chunks;
  inputs.rows = static_cast<int>(plan.tokens.size()) + inputs.sequences - chunks;
  inputs.page_entries = plan.pages.size();
  inputs.outputs = 0;
  inputs.mask_words = 0;
  for (int index = 0; index < chunks; ++index) {
    const Chunk& chunk = plan.chunks[index];
    inputs.outputs += chunk.outputs;
    if (chunk.draws()) inputs.mask_words += step.requests[index]->mask(chunk.end() - 1).size();
  }
}

void StepRunner::share(const StepInputs& inputs, std::span<const std::byte> staged) {
  auto whole = std::make_shared<StepInputs>(inputs);
  whole->inputs.assign(staged.begin(), staged.end());
  if (send_) send_(*whole);
  group_.send_to_workers(whole);
}

std::vector<TileTask> StepRunner::order_tiles(Step& step) {
  step.inputs_.tiles.clear();
  std::vector<TileTask> tasks;
  for (const PlannedTile& planned : step.plan.tiles) {
    const auto owner = std::find_if(step.requests.begin(), step.requests.end(),
                                    [&](const auto& request) { return request->id() == planned.request; });
    tasks.push_back({(*owner)->tile(planned.tile), planned.slot});
    step.inputs_.tiles.push_back(tasks.back().tile.grid);
  }
  return tasks;
}

// Points the staged rows at their image features. Returns how many there are.
int StepRunner::stage_image_rows(Step& step) const {
  auto* rows = at<BatchRow>(step.input_buffer_);
  int count = 0;
  for (int row = 0; row < std::ssize(step.plan.image_rows); ++row) {
    if (step.plan.image_rows[row] < 0) continue;
    rows[row].embedding_row = capacity_.rows + step.plan.image_rows[row];
    if (rows[row].adapter < 0) rows[row].adapter = kImageAdapter;
    ++count;
  }
  return count;
}

void StepRunner::stage_batch(Step& step, const InputLayout& layout) {
  const StepPlan& plan = step.plan;
  auto* rows = at<BatchRow>(step.input_buffer_);
  auto* staged_sequences = at<BatchSequence>(step.input_buffer_, layout.sequences);
  int row = 0;
  int decode_count = 0;
  int embedding_rows = 0;
  for (int sequence = 0; sequence < step.inputs_.sequences; ++sequence) {
    if (sequence >= std::ssize(plan.chunks)) {
      staged_sequences[sequence] = {.first_row = row};
      rows[row++] = {.sequence = sequence};
      ++decode_count;
      continue;
    }
    const Chunk& chunk = plan.chunks[sequence];
    const RequestState& request = *step.requests[sequence];
    staged_sequences[sequence] = {row, chunk.rows, chunk.end(), chunk.first_block, request.rope_log2_stretch()};
    for (int offset = 0; offset < chunk.rows; ++offset) {
      rows[row + offset] = {.token = plan.tokens[row + offset], .position = chunk.start + offset, .sequence = sequence};
      rows[row + offset].adapter = request.adapter();
      request.positions().place(rows[row + offset]);
    }
    embedding_rows = upload_embeddings(request, chunk, rows + row, embedding_rows);
    row += chunk.rows;
    decode_count += chunk.rows == 1 ? 1 : 0;
  }
  std::ranges::copy(plan.pages, at<std::int32_t>(step.input_buffer_, layout.pages));
  step.inputs_.decode_count = decode_count;
  step.inputs_.embedding_rows = embedding_rows;
}

// Points the chunk's `rows` at the embeddings that it has. Returns the next free embedding row.
int StepRunner::upload_embeddings(const RequestState& request, const Chunk& chunk, BatchRow* rows, int first_free) {
  const std::size_t hidden_size = capacity_.hidden_size;
  for (const EmbeddingSpan& span : request.spec().embeddings) {
    const int first = std::max(span.first_token, chunk.start);
    const int end = std::min(span.first_token + span.rows, chunk.end());
    if (first >= end) continue;
    device_.upload(rank_.embeddings().slice(first_free, 1).data,
                   span.values->data() + (first - span.first_token) * hidden_size,
                   (end - first) * hidden_size * sizeof(float));
    for (int position = first; position < end; ++position) rows[position - chunk.start].embedding_row = first_free++;
  }
  return first_free;
}

// Returns the length of all the lists of likeliest tokens together.
int StepRunner::stage_sampling(Step& step, const InputLayout& layout) const {
  auto* output_rows = at<std::int32_t>(step.input_buffer_, layout.output_rows);
  StepInputs& inputs = step.inputs_;
  inputs.biases.clear();
  inputs.passes.clear();
  int output = 0;
  int top_count = 0;
  int masks = 0;
  int first_row = 0;
  for (int sequence = 0; sequence < std::ssize(step.requests); ++sequence) {
    const Chunk& chunk = step.plan.chunks[sequence];
    const RequestState& request = *step.requests[sequence];
    for (int position = chunk.end() - chunk.outputs; position < chunk.end(); ++position, ++output) {
      const std::span<const LogitBias> biases = request.biases(position);
      if (inputs.passes.empty() || inputs.passes.back().outputs == capacity_.logit_rows ||
          inputs.passes.back().biases + biases.size() > capacity_.biases) {
        inputs.passes.push_back({.first_output = output, .first_bias = inputs.biases.size()});
      }
      HeadPass& pass = inputs.passes.back();
      SampleRow& row = step.sample_rows_[output] = request.sample_row(position);
      row.sequence = sequence;
      row.slot = position + 1 == chunk.end() ? chunk.slot : -1;
      row.first_bias = static_cast<std::int32_t>(pass.biases);
      row.first_top = top_count;
      if (!request.mask(position).empty()) row.mask = masks++;
      output_rows[output] = first_row + position - chunk.start;
      top_count += row.top_count;
      inputs.biases.insert(inputs.biases.end(), biases.begin(), biases.end());
      pass.biases += biases.size();
      ++pass.outputs;
    }
    first_row += chunk.rows;
  }
  return top_count;
}

// A row whose mask is late draws under its last one. That token goes only to its slot, which the redone step ignores.
std::span<const std::uint32_t> StepRunner::stage_masks(Step& step) const {
  const std::span masks(at<std::uint32_t>(step.input_buffer_, capacity_.mask_offset()), step.inputs_.mask_words);
  step.dropped_.assign(step.requests.size(), false);
  auto next = masks.begin();
  for (std::size_t index = 0; next != masks.end(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    if (chunk.draws()) next = std::ranges::copy(step.requests[index]->mask(chunk.end() - 1), next).out;
    step.dropped_[index] = step.lacks_mask(index);
  }
  return masks;
}

void StepRunner::request_rows(Step& step) const {
  int end = 0;
  for (std::size_t index = 0; index < step.requests.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    RequestState& request = *step.requests[index];
    end += chunk.outputs;
    const auto plan_copy = [&](OutputRows wanted, std::size_t width, std::vector<Step::RowCopy>& copies) {
      if (wanted == OutputRows::none || step.dropped_[index]) return;
      const int count = wanted == OutputRows::all ? chunk.outputs : static_cast<int>(chunk.draws());
      if (count > 0) copies.push_back({&request, end - count, count, std::vector<float>(count * width)});
    };
    plan_copy(request.spec().output_logits, capacity_.vocabulary, step.logits_);
    plan_copy(request.spec().output_hidden_states, capacity_.hidden_size, step.hidden_states_);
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

void StepRunner::collect(const Receiver& receiver) {
  const Watchdog::Watch watch(watchdog_.get());
  Step& step = steps_[collected_ % steps_.size()];
  step.fence_->wait();
  check_files();
  ++collected_;
  // A step that was launched ahead began when the one before it ended.
  const auto begun = std::max(step.launch_time_, std::exchange(last_end_, std::chrono::steady_clock::now()));
  last_duration_ = last_end_ - begun;
  for (Step::RowCopy& copy : step.logits_) {
    if (!copy.request->finished()) move_to_end(copy.request->update().logits, std::move(copy.values));
  }
  for (Step::RowCopy& copy : step.hidden_states_) {
    if (!copy.request->finished()) move_to_end(copy.request->update().hidden_states, std::move(copy.values));
  }
  const auto* chosen = at<TokenLogprob>(step.results_);
  const TokenLogprob* top = chosen + step.sample_rows_.size();
  int end = 0;
  for (std::size_t index = 0; index < step.requests.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    RequestState& request = *step.requests[index];
    end += chunk.outputs;
    if (request.finished() || step.dropped_[index]) continue;
    request.begin_chunk(chunk.start, begun);
    const std::size_t known = request.update().token_ids.size();
    for (int from_end = chunk.outputs; from_end > 0 && !request.finished(); --from_end) {
      const SampleRow& row = step.sample_rows_[end - from_end];
      request.record(chunk.end() - from_end, chosen[end - from_end], std::span(top + row.first_top, row.top_count));
    }
    receiver(request, std::span(request.update().token_ids).subspan(known));
  }
  step.logits_.clear();
  step.hidden_states_.clear();
  step.requests.clear();
}

}  // namespace tailrace
