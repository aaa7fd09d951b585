#include "engine/step_runner.h"

#include <algorithm>
#include <exception>

#include "base/arithmetic.h"
#include "engine/memory_plan.h"

namespace tailrace {
namespace {

// Room for a usual number of bans and biases in every sequence, and for the whole vocabulary in any one.
constexpr std::size_t kBiasesPerSequence = 32;

template <typename Value>
Value* at(const Buffer& buffer, std::size_t offset = 0) {
  return reinterpret_cast<Value*>(buffer.get() + offset);
}

/// The offset at which the part after an array starts.
template <typename Value>
std::size_t after(std::size_t offset, std::size_t count) {
  return round_up(offset + count * sizeof(Value), 16);
}

}  // namespace

/// Where a step's inputs lie in their one buffer, the rows being first. The batch's own parts lead, so that their
/// addresses follow from the counts of rows and sequences alone, as a replay needs.
struct InputLayout {
  InputLayout(std::size_t row_count, std::size_t sequence_count, std::size_t page_count, std::size_t output_count,
              std::size_t mask_word_count)
      : sequences(after<BatchRow>(0, row_count)),
        pages(after<BatchSequence>(sequences, sequence_count)),
        output_rows(after<std::int32_t>(pages, page_count)),
        sample_rows(after<std::int32_t>(output_rows, output_count)),
        masks(after<SampleRow>(sample_rows, output_count)),
        biases(after<std::uint32_t>(masks, mask_word_count)) {}

  std::size_t sequences;
  std::size_t pages;
  std::size_t output_rows;
  std::size_t sample_rows;
  std::size_t masks;
  std::size_t biases;
};

namespace {

std::size_t input_bytes(const StepCapacity& most) {
  const std::size_t masks = static_cast<std::size_t>(most.sequences) * mask_words(most.vocabulary);
  return after<LogitBias>(InputLayout(most.rows, most.sequences, most.page_entries, most.rows, masks).biases,
                          most.biases);
}

// Each output row's chosen token, then all the lists of likeliest tokens.
std::size_t result_bytes(const StepCapacity& most) {
  const std::size_t top = static_cast<std::size_t>(most.sequences) * std::min(kMaxTopLogprobs, most.vocabulary);
  // A prompt's row may list its likeliest token too.
  return after<TokenLogprob>(0, 2 * static_cast<std::size_t>(most.rows) + top);
}

int image_table_rows(const TileLimits& tiles) {
  return tiles.slots > 0 ? kSeparatorRows + tiles.slots * tiles.rows : 0;
}

std::size_t embedding_bytes(const StepCapacity& most) {
  return after<float>(0, (static_cast<std::size_t>(most.rows) + image_table_rows(most.tiles)) * most.width);
}

std::size_t slot_bytes(const StepCapacity& most) { return after<std::int32_t>(0, most.sequences); }

}  // namespace

StepCapacity::StepCapacity(const Device& device, const DecoderShape& shape, const SchedulerLimits& limits,
                           int session_len)
    : sequences(device.padded_decode_count(limits.sequences)),
      rows(std::max(limits.sequences + limits.prompt_rows, sequences)),
      logit_rows(std::min(rows, kMaxLogitRows)),
      vocabulary(shape.vocabulary),
      width(shape.width),
      page_entries(static_cast<std::size_t>(limits.sequences) * ceil_div(session_len, kPageTokens)),
      biases(vocabulary + kBiasesPerSequence * limits.sequences),
      tiles(limits.tiles) {}

std::size_t StepCapacity::device_bytes() const {
  return input_bytes(*this) + result_bytes(*this) + embedding_bytes(*this) + slot_bytes(*this);
}

StepRunner::StepRunner(Device& device, Decoder& decoder, ImageEncoder* encoder, const StepCapacity& capacity, int pages)
    : device_(device),
      decoder_(decoder),
      encoder_(encoder),
      capacity_(capacity),
      cache_(device.create_cache(decoder.attention_shape(), pages)),
      inputs_(device.allocate(input_bytes(capacity))),
      results_(device.allocate(result_bytes(capacity))),
      embeddings_(device.allocate(embedding_bytes(capacity))),
      slot_tokens_(device.allocate(slot_bytes(capacity))),
      page_tokens_(device.allocate(kPageTokenBytes * pages)) {
  for (Step& step : steps_) {
    step.inputs_ = device.allocate_staging(input_bytes(capacity));
    step.results_ = device.allocate_staging(result_bytes(capacity));
    step.fence_ = device.create_fence();
    if (encoder != nullptr) step.pixels_ = device.allocate_staging(encoder->input_bytes(capacity.tiles));
  }
  if (encoder != nullptr) {
    encoder->allocate(capacity.tiles, embeddings().slice(capacity.rows, image_table_rows(capacity.tiles)));
  }
}

StepRunner::~StepRunner() {
  try {
    next().fence_->record();
    next().fence_->wait();
  } catch (const std::exception&) {
    // A device that has failed no longer touches the steps' memory, which is all that the wait was for.
  }
}

void StepRunner::launch() {
  Step& step = next();
  const StepPlan& plan = step.plan;
  const int chunks = static_cast<int>(plan.chunks.size());
  const bool decode_only = plan.tokens.size() == plan.chunks.size();
  const int sequences = decode_only ? device_.padded_decode_count(chunks) : chunks;
  int outputs = 0;
  std::size_t mask_word_count = 0;
  for (int index = 0; index < chunks; ++index) {
    const Chunk& chunk = plan.chunks[index];
    outputs += chunk.outputs;
    if (chunk.draws()) mask_word_count += step.jobs[index]->mask(chunk.end() - 1).size();
  }
  const InputLayout layout(plan.tokens.size() + (sequences - chunks), sequences, plan.pages.size(), outputs,
                           mask_word_count);

  encode_tiles(step);
  Batch batch = stage_batch(step, layout, sequences);
  const RowSpan image_rows = stage_image_rows(step);
  if (image_rows.count > 0) batch.embeddings = embeddings();
  step.sample_rows_ = {at<SampleRow>(step.inputs_, layout.sample_rows), static_cast<std::size_t>(outputs)};
  const int top_count = stage_sampling(step, layout);
  request_rows(step);
  const std::size_t staged_biases = step.biases_.size() <= capacity_.biases ? step.biases_.size() : 0;
  std::copy_n(step.biases_.begin(), staged_biases, at<LogitBias>(step.inputs_, layout.biases));
  device_.upload(inputs_.get(), step.inputs_.get(), layout.biases + staged_biases * sizeof(LogitBias));

  if (decode_only && batch.embeddings.count == 0) {
    device_.replay(sequences, [&] { decoder_.forward(batch, *cache_); });
  } else {
    decoder_.forward(batch, *cache_, image_rows);
  }
  run_head(step, layout, batch);
  if (outputs > 0) device_.download(step.results_.get(), results_.get(), (outputs + top_count) * sizeof(TokenLogprob));
  step.fence_->record();
  ++launched_;
}

Rows StepRunner::embeddings() const {
  return {embeddings_.get(), DType::f32, capacity_.rows + image_table_rows(capacity_.tiles), capacity_.width};
}

void StepRunner::encode_tiles(const Step& step) {
  if (step.plan.tiles.empty()) return;
  std::vector<TileOrder> orders;
  for (const PlannedTile& planned : step.plan.tiles) {
    const auto owner =
        std::find_if(step.jobs.begin(), step.jobs.end(), [&](const auto& job) { return job->id() == planned.request; });
    orders.push_back({(*owner)->tile(planned.tile), planned.slot});
  }
  encoder_->encode(orders, step.pixels_.get());
}

// Points the staged rows at their image features. Returns the span from the first such row to the last.
RowSpan StepRunner::stage_image_rows(Step& step) const {
  auto* rows = at<BatchRow>(step.inputs_);
  RowSpan span;
  for (int row = 0; row < std::ssize(step.plan.image_rows); ++row) {
    if (step.plan.image_rows[row] < 0) continue;
    rows[row].embedding_row = capacity_.rows + step.plan.image_rows[row];
    rows[row].adapter = kImageAdapter;
    if (span.count == 0) span.first = row;
    span.count = row + 1 - span.first;
  }
  return span;
}

Batch StepRunner::stage_batch(Step& step, const InputLayout& layout, int sequences) {
  const StepPlan& plan = step.plan;
  auto* rows = at<BatchRow>(step.inputs_);
  auto* staged_sequences = at<BatchSequence>(step.inputs_, layout.sequences);
  int row = 0;
  int decode_count = 0;
  int embedding_rows = 0;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    if (sequence >= std::ssize(plan.chunks)) {
      staged_sequences[sequence] = {.first_row = row};
      rows[row++] = {.sequence = sequence};
      ++decode_count;
      continue;
    }
    const Chunk& chunk = plan.chunks[sequence];
    const Job& job = *step.jobs[sequence];
    staged_sequences[sequence] = {row, chunk.rows, chunk.end(), chunk.first_page, job.rope_log2_stretch()};
    for (int offset = 0; offset < chunk.rows; ++offset) {
      rows[row + offset] = {.token = plan.tokens[row + offset], .position = chunk.start + offset, .sequence = sequence};
    }
    embedding_rows = upload_embeddings(job, chunk, rows + row, embedding_rows);
    row += chunk.rows;
    decode_count += chunk.rows == 1 ? 1 : 0;
  }
  std::ranges::copy(plan.pages, at<std::int32_t>(step.inputs_, layout.pages));
  return {.row_count = row,
          .sequence_count = sequences,
          .decode_count = decode_count,
          .rows = at<BatchRow>(inputs_),
          .sequences = at<BatchSequence>(inputs_, layout.sequences),
          .pages = at<std::int32_t>(inputs_, layout.pages),
          .slot_tokens = at<std::int32_t>(slot_tokens_),
          .page_tokens = at<std::int32_t>(page_tokens_),
          .embeddings = embeddings().slice(0, embedding_rows)};
}

// Points the chunk's `rows` at the embeddings that it has. Returns the next free embedding row.
int StepRunner::upload_embeddings(const Job& job, const Chunk& chunk, BatchRow* rows, int first_free) {
  const std::size_t width = capacity_.width;
  for (const EmbeddingSpan& span : job.request().embeddings) {
    const int first = std::max(span.first_token, chunk.start);
    const int end = std::min(span.first_token + span.rows, chunk.end());
    if (first >= end) continue;
    device_.upload(at<float>(embeddings_) + first_free * width,
                   span.values->data() + (first - span.first_token) * width, (end - first) * width * sizeof(float));
    for (int position = first; position < end; ++position) rows[position - chunk.start].embedding_row = first_free++;
  }
  return first_free;
}

// Returns the length of all the lists of likeliest tokens together.
int StepRunner::stage_sampling(Step& step, const InputLayout& layout) const {
  auto* output_rows = at<std::int32_t>(step.inputs_, layout.output_rows);
  step.biases_.clear();
  step.passes_.clear();
  int output = 0;
  int top_count = 0;
  int masks = 0;
  int first_row = 0;
  for (int sequence = 0; sequence < std::ssize(step.jobs); ++sequence) {
    const Chunk& chunk = step.plan.chunks[sequence];
    const Job& job = *step.jobs[sequence];
    for (int position = chunk.end() - chunk.outputs; position < chunk.end(); ++position, ++output) {
      const std::span<const LogitBias> biases = job.biases(position);
      if (step.passes_.empty() || step.passes_.back().outputs == capacity_.logit_rows ||
          step.passes_.back().biases + biases.size() > capacity_.biases) {
        step.passes_.push_back({.first_output = output, .first_bias = step.biases_.size()});
      }
      Step::HeadPass& pass = step.passes_.back();
      SampleRow& row = step.sample_rows_[output] = job.sample_row(position);
      row.sequence = sequence;
      row.slot = position + 1 == chunk.end() ? chunk.slot : -1;
      row.first_bias = static_cast<std::int32_t>(pass.biases);
      row.first_top = top_count;
      if (const std::span<const std::uint32_t> mask = job.mask(position); !mask.empty()) {
        row.mask = masks++;
        std::ranges::copy(mask, at<std::uint32_t>(step.inputs_, layout.masks) + row.mask * mask.size());
      }
      output_rows[output] = first_row + position - chunk.start;
      top_count += row.top_count;
      step.biases_.insert(step.biases_.end(), biases.begin(), biases.end());
      pass.biases += biases.size();
      ++pass.outputs;
    }
    first_row += chunk.rows;
  }
  return top_count;
}

void StepRunner::request_rows(Step& step) const {
  int end = 0;
  for (std::size_t index = 0; index < step.jobs.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    Job& job = *step.jobs[index];
    end += chunk.outputs;
    const auto request = [&](OutputRows wanted, std::size_t width, std::vector<Step::RowCopy>& copies) {
      if (wanted == OutputRows::none) return;
      const int count = wanted == OutputRows::all ? chunk.outputs : static_cast<int>(chunk.draws());
      if (count > 0) copies.push_back({&job, end - count, count, std::vector<float>(count * width)});
    };
    request(job.request().output_logits, capacity_.vocabulary, step.logits_);
    request(job.request().output_hidden_states, capacity_.width, step.hidden_states_);
  }
}

void StepRunner::run_head(Step& step, const InputLayout& layout, const Batch& batch) {
  for (const Step::HeadPass& pass : step.passes_) {
    auto* biases = at<LogitBias>(inputs_, layout.biases);
    if (step.biases_.size() <= capacity_.biases) {
      biases += pass.first_bias;
    } else if (pass.biases > 0) {
      device_.upload(biases, &step.biases_[pass.first_bias], pass.biases * sizeof(LogitBias));
    }
    const auto* rows = at<std::int32_t>(inputs_, layout.output_rows) + pass.first_output;
    const Rows logits = decoder_.logits(rows, pass.outputs);
    device_.sample(logits, batch,
                   {.rows = at<SampleRow>(inputs_, layout.sample_rows) + pass.first_output,
                    .biases = biases,
                    .chosen = at<TokenLogprob>(results_) + pass.first_output,
                    .top_logprobs = at<TokenLogprob>(results_) + step.sample_rows_.size(),
                    .masks = at<std::uint32_t>(inputs_, layout.masks)});
    download_rows(logits, pass.first_output, step.logits_);
    if (!step.hidden_states_.empty()) {
      download_rows(decoder_.hidden_states(rows, pass.outputs), pass.first_output, step.hidden_states_);
    }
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
  Step& step = steps_[collected_ % steps_.size()];
  step.fence_->wait();
  ++collected_;
  for (Step::RowCopy& copy : step.logits_) {
    if (!copy.job->finished()) move_to_end(copy.job->update().logits, std::move(copy.values));
  }
  for (Step::RowCopy& copy : step.hidden_states_) {
    if (!copy.job->finished()) move_to_end(copy.job->update().hidden_states, std::move(copy.values));
  }
  const auto* chosen = at<TokenLogprob>(step.results_);
  const TokenLogprob* top = chosen + step.sample_rows_.size();
  int end = 0;
  for (std::size_t index = 0; index < step.jobs.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    Job& job = *step.jobs[index];
    end += chunk.outputs;
    if (job.finished()) continue;
    job.begin_chunk(chunk.start);
    const std::size_t known = job.update().token_ids.size();
    for (int from_end = chunk.outputs; from_end > 0 && !job.finished(); --from_end) {
      const SampleRow& row = step.sample_rows_[end - from_end];
      job.record(chunk.end() - from_end, chosen[end - from_end], std::span(top + row.first_top, row.top_count));
    }
    receiver(job, std::span(job.update().token_ids).subspan(known));
  }
  step.logits_.clear();
  step.hidden_states_.clear();
  step.jobs.clear();
}

}  // namespace tailrace
