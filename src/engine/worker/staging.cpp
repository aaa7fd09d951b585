#include "engine/worker/staging.h"

#include <algorithm>
#include <bit>

namespace tailrace {
namespace {

// Sets the counts that decide the layout of the inputs. A step that only decodes is padded, with sequences that hold
// the spare rows, and has an output for every row.
void count_inputs(Step& step, const Rank& rank) {
  const StepPlan& plan = step.plan;
  StepInputs& inputs = step.inputs;
  inputs.rows = static_cast<int>(plan.tokens.size());
  inputs.sequences = static_cast<int>(plan.chunks.size());
  inputs.page_entries = plan.pages.size();
  inputs.decode_count = inputs.outputs = inputs.script_tokens = 0;
  inputs.mask_words = 0;
  unsigned widest = 1;
  for (std::size_t index = 0; index < plan.chunks.size(); ++index) {
    const Chunk& chunk = plan.chunks[index];
    const RequestState& request = *step.requests[index];
    inputs.decode_count += chunk.rows == 1 + chunk.drafts ? 1 : 0;
    inputs.outputs += chunk.outputs;
    inputs.mask_words +=
        std::size_t{1} * request.mask_count(chunk.draw_count()) * mask_words(rank.capacity().vocabulary);
    if (chunk.draws() && !request.spec().replayed_tokens.empty()) inputs.script_tokens += kScriptTokens;
    widest = std::max<unsigned>(widest, 1 + chunk.drafts);
  }
  inputs.decode_width = static_cast<int>(std::bit_ceil(widest));
  if (plan.only_decodes()) {
    const int spare_rows = rank.device().padded_decode_count(inputs.rows) - inputs.rows;
    inputs.outputs = inputs.rows += spare_rows;
    inputs.decode_count = inputs.sequences =
        rank.device().padded_decode_count(inputs.sequences + ceil_div(spare_rows, inputs.decode_width));
  }
  inputs.runs_drafter = plan.runs_drafter && inputs.sequences <= rank.capacity().drafting_sequences ? 1 : 0;
}

// Points the chunk's `rows` at the embeddings that it has. Returns the next free embedding row.
int upload_embeddings(Rank& rank, const RequestState& request, const Chunk& chunk, BatchRow* rows, int first_free) {
  const std::size_t hidden_size = rank.capacity().hidden_size;
  for (const EmbeddingSpan& span : request.spec().embeddings) {
    const int first = std::max(span.first_token, chunk.start);
    const int end = std::min(span.first_token + span.rows, chunk.end());
    if (first >= end) continue;
    rank.device().upload(rank.embeddings().slice(first_free, 1).data,
                         span.values->data() + (first - span.first_token) * hidden_size,
                         (end - first) * hidden_size * sizeof(float));
    for (int position = first; position < end; ++position) rows[position - chunk.start].embedding_row = first_free++;
  }
  return first_free;
}

void stage_batch(Step& step, Rank& rank, const InputLayout& layout) {
  const StepPlan& plan = step.plan;
  StepInputs& inputs = step.inputs;
  auto* rows = at<BatchRow>(step.input_buffer);
  auto* sequences = at<BatchSequence>(step.input_buffer, layout.sequences);
  int row = 0;
  inputs.embedding_rows = 0;
  for (int sequence = 0; sequence < inputs.sequences; ++sequence) {
    if (sequence >= std::ssize(plan.chunks)) {
      sequences[sequence] = {row, std::min(inputs.decode_width, inputs.rows - row)};
      for (const int end = row + sequences[sequence].rows; row < end; ++row) rows[row] = {.sequence = sequence};
      continue;
    }
    const Chunk& chunk = plan.chunks[sequence];
    const RequestState& request = *step.requests[sequence];
    sequences[sequence] = {row,         chunk.rows, chunk.end(), chunk.first_block, request.rope_log2_stretch(chunk),
                           chunk.states};
    for (int offset = 0; offset < chunk.rows; ++offset) {
      rows[row + offset] = {.token = plan.tokens[row + offset], .position = chunk.start + offset, .sequence = sequence};
      rows[row + offset].adapter = request.adapter();
      request.positions().place(rows[row + offset]);
    }
    inputs.embedding_rows = upload_embeddings(rank, request, chunk, rows + row, inputs.embedding_rows);
    row += chunk.rows;
  }
  std::ranges::copy(plan.pages, at<std::int32_t>(step.input_buffer, layout.pages));
}

// Points the staged rows at their image features. Returns how many there are.
int stage_image_rows(Step& step, const StepCapacity& capacity) {
  auto* rows = at<BatchRow>(step.input_buffer);
  int count = 0;
  for (int row = 0; row < std::ssize(step.plan.image_rows); ++row) {
    if (step.plan.image_rows[row] < 0) continue;
    rows[row].embedding_row = capacity.rows + step.plan.image_rows[row];
    rows[row].sees_ahead = step.plan.sees_ahead[row];
    if (rows[row].adapter < 0) rows[row].adapter = kImageAdapter;
    ++count;
  }
  return count;
}

void stage_slot_uses(Step& step, const InputLayout& layout) {
  const std::span uses(at<SlotUse>(step.input_buffer, layout.slot_uses), step.inputs.sequences);
  auto* script = at<std::int32_t>(step.input_buffer, layout.pages);
  std::ranges::fill(uses, SlotUse{});
  int outputs = 0;
  int next_script = layout.first_script_token();
  for (std::size_t index = 0; index < step.requests.size(); ++index) {
    const Chunk& chunk = step.plan.chunks[index];
    const RequestState& request = *step.requests[index];
    outputs += chunk.outputs;
    uses[index].next_token = chunk.next_token;
    if (!chunk.draws()) continue;
    const int first_position = chunk.end() - chunk.draw_count();
    uses[index] = {.slot = chunk.slot,
                   .draws = chunk.draw_count(),
                   .first_draw = outputs - chunk.draw_count(),
                   .imposed = request.imposed_at(first_position),
                   .resumes = chunk.resumes,
                   .has_draft_pages = chunk.has_draft_pages};
    if (request.spec().replayed_tokens.empty()) continue;
    uses[index].script = next_script;
    for (int offset = -kMaxDrafts; offset <= kMaxDrafts; ++offset) {
      script[next_script++] = request.replayed_at(first_position + offset);
    }
  }
}

// The pass that takes one more output, which brings so many new biases.
HeadPass& pass_for(StepInputs& inputs, const StepCapacity& capacity, int output, std::size_t biases) {
  if (inputs.passes.empty() || inputs.passes.back().outputs == capacity.logit_rows ||
      inputs.passes.back().biases + biases > capacity.biases) {
    inputs.passes.push_back({.first_output = output, .first_bias = inputs.biases.size()});
  }
  HeadPass& pass = inputs.passes.back();
  ++pass.outputs;
  pass.biases += biases;
  return pass;
}

// A step with drafts has few enough rows for one pass, so a chunk's drafts can share its first row's biases.
void stage_sampling(Step& step, const StepCapacity& capacity, const InputLayout& layout) {
  auto* output_rows = at<std::int32_t>(step.input_buffer, layout.output_rows);
  StepInputs& inputs = step.inputs;
  step.sample_rows = {at<SampleRow>(step.input_buffer, layout.sample_rows), static_cast<std::size_t>(inputs.outputs)};
  inputs.biases.clear();
  inputs.passes.clear();
  step.top_count = 0;
  int output = 0;
  int masks = 0;
  int first_row = 0;
  for (int sequence = 0; sequence < std::ssize(step.requests); ++sequence) {
    const Chunk& chunk = step.plan.chunks[sequence];
    const RequestState& request = *step.requests[sequence];
    const int mask_count = request.mask_count(chunk.draw_count());
    for (int position = chunk.end() - chunk.outputs; position < chunk.end(); ++position, ++output) {
      const int draw = position - (chunk.end() - chunk.draw_count());
      const std::span<const LogitBias> biases = draw > 0 ? std::span<const LogitBias>() : request.biases(position);
      const HeadPass& pass = pass_for(inputs, capacity, output, biases.size());
      inputs.biases.insert(inputs.biases.end(), biases.begin(), biases.end());
      SampleRow& row = step.sample_rows[output] = request.sample_row(position);
      row.sequence = sequence;
      row.later_rows = chunk.end() - 1 - position;
      row.first_bias = layout.first_bias() + static_cast<int>(pass.biases) - row.bias_count;
      row.first_top = step.top_count;
      if (draw >= 0 && mask_count > 0) row.mask = masks + std::min(draw, mask_count - 1);
      output_rows[output] = first_row + position - chunk.start;
      step.top_count += row.top_count;
    }
    masks += mask_count;
    first_row += chunk.rows;
  }
  // Padding repeats the first row, which adds nothing to a shortlist.
  for (; output < inputs.outputs; ++output) {
    pass_for(inputs, capacity, output, 0);
    step.sample_rows[output] = {.forced_token = 0, .first_bias = layout.first_bias(), .reads_best = 1};
    output_rows[output] = 0;
  }
}

}  // namespace

void stage_inputs(Step& step, Rank& rank) {
  StepInputs& inputs = step.inputs;
  const StepCapacity& capacity = rank.capacity();
  count_inputs(step, rank);
  const InputLayout layout(inputs);
  stage_batch(step, rank, layout);
  inputs.image_rows = stage_image_rows(step, capacity);
  stage_slot_uses(step, layout);
  stage_sampling(step, capacity, layout);
  const std::size_t staged_biases = inputs.biases.size() <= capacity.biases ? inputs.biases.size() : 0;
  std::copy_n(inputs.biases.begin(), staged_biases, at<LogitBias>(step.input_buffer, layout.biases));
  step.staged = {step.input_buffer.get(), layout.biases + staged_biases * sizeof(LogitBias)};
}

// A draft without a mask has every token banned, so the step gains nothing from it. A chunk whose masks are late draws
// under its last ones. Those tokens go only to its slot, which the redone step ignores.
std::span<const std::uint32_t> stage_masks(Step& step, const StepCapacity& capacity) {
  const std::span staged(at<std::uint32_t>(step.input_buffer, capacity.mask_offset()), step.inputs.mask_words);
  step.dropped.assign(step.requests.size(), false);
  auto next = staged.begin();
  for (std::size_t index = 0; next != staged.end(); ++index) {
    const RequestState& request = *step.requests[index];
    for (int draw = 0; draw < request.mask_count(step.plan.chunks[index].draw_count()); ++draw) {
      next = draw < std::ssize(request.masks()) ? std::ranges::copy(request.masks()[draw], next).out
                                                : std::fill_n(next, mask_words(capacity.vocabulary), 0U);
    }
    step.dropped[index] = step.lacks_masks(index);
  }
  return staged;
}

}  // namespace tailrace
