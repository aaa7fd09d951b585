#include "engine/nodes/step_message.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "engine/options.h"
#include "engine/requests/request.h"

namespace tailrace {
namespace {

constexpr std::int64_t kAny = std::numeric_limits<std::int32_t>::max();

/// For a writer or a reader.
template <typename Coder, typename Inputs>
void visit_fields(Coder& coder, Inputs& step) {
  coder.field(step.rows);
  coder.field(step.sequences);
  coder.field(step.decode_count);
  coder.field(step.decode_width);
  coder.field(step.page_entries);
  coder.field(step.outputs);
  coder.field(step.script_tokens);
  coder.field(step.runs_drafter);
  coder.field(step.mask_words);
  coder.list(step.tiles);
  coder.field(step.embedding_rows);
  coder.field(step.image_rows);
  coder.list(step.passes);
  coder.list(step.biases);
  coder.list(step.inputs);
}

/// A size above 2^63 turns negative, and so fails too.
void within(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return;
  reject_message(concat("in a step, ", name, " is ", value, ", outside ", least, " to ", most));
}

void equal(const char* name, std::int64_t value, std::int64_t expected) { within(name, value, expected, expected); }

void require(bool holds, const char* flaw) {
  if (!holds) reject_message(concat("in a step, ", flaw));
}

/// Each check relies on those before it.
class StepCheck {
 public:
  StepCheck(const StepInputs& step, const StepCapacity& most, const MemoryPlan& plan, int loras)
      : step_(step), most_(most), plan_(plan), loras_(loras), layout_(step) {}

  void run() const {
    check_counts();
    check_biases();
    check_sequences();
    const int history_pages = plan_.limits.history_pages();
    for (std::size_t entry = 0; entry < step_.page_entries; ++entry) {
      const int pages = entry % most_.page_columns == 0 ? history_pages : plan_.limits.pool_pages();
      within("a page", input<std::int32_t>(layout_.pages, entry), 0, pages - 1);
    }
    check_passes();
  }

 private:
  template <typename Value>
  Value input(std::size_t part, std::size_t index) const {
    Value value{};
    std::memcpy(&value, &step_.inputs[part + index * sizeof(Value)], sizeof value);
    return value;
  }

  void check_counts() const {
    within("the count of rows", step_.rows, 1, most_.rows);
    within("the count of sequences", step_.sequences, 1, std::min(step_.rows, most_.sequences));
    within("the most rows of a decoding sequence", step_.decode_width, 1, most_.draft_rows > 0 ? kMaxDrafts + 1 : 1);
    const bool has_drafts = step_.decode_width > 1;
    if (has_drafts) within("the count of rows with drafts", step_.rows, 1, most_.draft_rows);
    within("the count of decoding sequences", step_.decode_count, has_drafts ? step_.sequences : 0, step_.sequences);
    within("the count of replayed tokens", step_.script_tokens, 0, std::int64_t{kScriptTokens} * most_.sequences);
    within("the drafter's flag", step_.runs_drafter, 0, step_.sequences <= most_.drafting_sequences ? 1 : 0);
    within("the count of pages", step_.page_entries, 0, most_.page_entries);
    within("the count of outputs", step_.outputs, 0, step_.rows);
    within("the masks' size", step_.mask_words, 0, std::int64_t{most_.sequences} * mask_words(most_.vocabulary));
    std::int64_t tiles = 0;
    for (const TileGrid grid : step_.tiles) {
      for (const int side : {grid.columns, grid.rows}) within("a picture's side", side, 1, most_.tiles.batch);
      within("the count of tiles", tiles += grid.tiles(), 0, most_.tiles.batch);
    }
    within("the count of embeddings", step_.embedding_rows, 0, step_.rows);
    within("the count of image rows", step_.image_rows, 0, step_.rows);
  }

  void check_biases() const {
    const std::size_t staged = step_.biases.size() <= most_.biases ? step_.biases.size() * sizeof(LogitBias) : 0;
    equal("the inputs' size", step_.inputs.size(), layout_.biases + staged);
    require(staged == 0 || std::memcmp(&step_.inputs[layout_.biases], step_.biases.data(), staged) == 0,
            "the two lists of biases differ");
    for (const auto& [token, bias] : step_.biases) {
      within("a biased token", token, 0, most_.vocabulary - 1);
      require(!std::isnan(bias), "a bias is not a number");
    }
  }

  void check_sequences() const {
    int next_row = 0;
    for (int index = 0; index < step_.sequences; ++index) {
      const auto sequence = input<BatchSequence>(layout_.sequences, index);
      const bool decodes = index < step_.decode_count;
      equal("a sequence's first row", sequence.first_row, next_row);
      const bool is_padding = decodes && sequence.length == 0;
      within("a sequence's count of rows", sequence.rows, is_padding && index > 0 && step_.decode_width > 1 ? 0 : 1,
             std::min(step_.rows - next_row, decodes ? step_.decode_width : step_.rows));
      within("a sequence's length", sequence.length, is_padding ? 0 : sequence.rows, plan_.limits.session_len);
      check_states(sequence, decodes);
      check_slot_use(input<SlotUse>(layout_.slot_uses, index), sequence);
      within(
          "a sequence's first block", sequence.first_block, 0,
          static_cast<std::int64_t>(step_.page_entries) / most_.page_columns - ceil_div(sequence.length, kPageTokens));
      require(std::isfinite(sequence.rope_log2_stretch), "a stretch is not finite");
      for (const int end = next_row + sequence.rows; next_row < end; ++next_row) {
        const auto row = input<BatchRow>(0, next_row);
        check_row(row, index);
        within("the count of rows seen ahead", row.sees_ahead, 0, decodes ? 0 : end - 1 - next_row);
      }
    }
    equal("the sum of the sequences' rows", next_row, step_.rows);
  }

  void check_states(const BatchSequence& sequence, bool decodes) const {
    const StateUse& use = sequence.states;
    const int last = std::max(plan_.limits.states - 1, 0);
    for (const int state : {use.state, use.source}) within("a recurrent state", state, 0, last);
    within("a count of replayed tokens", use.replayed, decodes ? -1 : 0, 0);
    for (const Snapshot& snapshot : use.snapshots) {
      within("a snapshot's state", snapshot.state, 0, last);
      if (snapshot.tokens == 0) continue;
      require(!decodes || sequence.rows == 1, "a sequence makes a snapshot of drafts");
      within("a snapshot's length", snapshot.tokens, sequence.length - sequence.rows + 1, sequence.length);
    }
  }

  void check_slot_use(const SlotUse& use, const BatchSequence& sequence) const {
    within("a slot", use.slot, 0, most_.sequences - 1);
    within("a sequence's count of draws", use.draws, 0, std::min({sequence.rows, sequence.length, step_.decode_width}));
    within("a sequence's first draw", use.first_draw, 0, step_.outputs - use.draws);
    require(use.resumes == 0 || use.draws == sequence.rows, "a sequence resumes with rows that do not draw");
    require(use.has_draft_pages == 0 || use.draws > 0, "a sequence drafts without drawing");
    if (use.script == -1) return;
    const int first = layout_.first_script_token();
    within("a replayed text's start", use.script, first, first + step_.script_tokens - kScriptTokens);
    for (int entry = use.script; entry < use.script + kScriptTokens; ++entry) {
      within("a replayed token", input<std::int32_t>(layout_.pages, entry), 0, most_.vocabulary - 1);
    }
  }

  void check_row(const BatchRow& row, int sequence) const {
    // These ranks hold no embedding rows, and give zeros for any. Such a row's token is never looked up.
    within("an embedding's row", row.embedding_row, -1, kAny);
    within("a token", row.token, 0, row.embedding_row < 0 ? most_.vocabulary - 1 : kAny);
    within("a position", row.position, 0, kMaxSessionLength - 1);  // A video's time may pass session_len.
    for (const int offset : {row.height_offset, row.width_offset}) {
      within("a position's offset", offset, -row.position, kMaxSessionLength - 1 - row.position);
    }
    equal("a row's sequence", row.sequence, sequence);
    within("an adapter", row.adapter, -1, kImageAdapter + loras_);
    require(row.adapter != kImageAdapter || step_.image_rows > 0, "an image's row is not counted");
  }

  void check_passes() const {
    int next_output = 0;
    for (const HeadPass& pass : step_.passes) {
      equal("a pass's first output", pass.first_output, next_output);
      within("a pass's count of outputs", pass.outputs, 1, std::min(most_.logit_rows, step_.outputs - next_output));
      within("a pass's first bias", pass.first_bias, 0, step_.biases.size());
      within("a pass's count of biases", pass.biases, 0, std::min(most_.biases, step_.biases.size() - pass.first_bias));
      for (const int end = next_output + pass.outputs; next_output < end; ++next_output) {
        within("an output's row", input<std::int32_t>(layout_.output_rows, next_output), 0, step_.rows - 1);
        check_sample(input<SampleRow>(layout_.sample_rows, next_output), pass);
      }
    }
    equal("the sum of the passes' outputs", next_output, step_.outputs);
  }

  void check_sample(const SampleRow& row, const HeadPass& pass) const {
    const std::int64_t top_room =
        (most_.result_bytes() - chosen_offset(step_.sequences)) / sizeof(TokenLogprob) - step_.outputs;
    within("a draw's sequence", row.sequence, 0, step_.sequences - 1);
    within("a prompt's length", row.prompt_length, 0, plan_.limits.session_len);
    within("a draw's count of later rows", row.later_rows, 0, step_.rows - 1);
    within("a forced token", row.forced_token, -1, most_.vocabulary - 1);
    within("the count of tokens", row.token_count, 0, most_.vocabulary);
    within("top_k", row.top_k, 0, most_.vocabulary);
    const std::int64_t first_bias = std::int64_t{row.first_bias} - layout_.first_bias();
    within("a draw's first bias", first_bias, 0, pass.biases);
    within("a draw's count of biases", row.bias_count, 0, pass.biases - first_bias);
    within("a count of likeliest tokens", row.top_count, 0,
           std::min(kMaxTopLogprobs, row.token_count > 0 ? row.token_count : most_.vocabulary));
    within("the first of the likeliest tokens", row.first_top, 0, top_room - row.top_count);
    within("a mask", row.mask, -1, static_cast<std::int64_t>(step_.mask_words) / mask_words(most_.vocabulary) - 1);
    require(row.temperature >= 0 && row.top_p >= 0 && row.top_p <= 1 && row.min_p >= 0 && row.min_p <= 1 &&
                row.repetition_penalty >= 0 && !std::isnan(row.presence_penalty) && !std::isnan(row.frequency_penalty),
            "a sampling setting is out of range");
  }

  const StepInputs& step_;
  const StepCapacity& most_;
  const MemoryPlan& plan_;
  int loras_;
  InputLayout layout_;
};

}  // namespace

Message encode_step(const StepInputs& step) {
  MessageWriter writer;
  visit_fields(writer, step);
  return writer.finish();
}

std::size_t longest_step_message(const StepCapacity& most) {
  // Each sequence draws once at most, and may bias every token.
  return sizeof(StepInputs) + most.input_bytes() + sizeof(HeadPass) * most.rows + sizeof(TileGrid) * most.tiles.batch +
         sizeof(LogitBias) * most.sequences * most.vocabulary;
}

StepInputs decode_step(std::string_view message, const StepCapacity& most, const MemoryPlan& plan, int loras) {
  StepInputs step;
  MessageReader reader(message);
  visit_fields(reader, step);
  reader.finish();
  StepCheck(step, most, plan, loras).run();
  return step;
}

std::string_view encode_masks(std::span<const std::uint32_t> masks) {
  return {reinterpret_cast<const char*>(masks.data()), masks.size_bytes()};
}

std::vector<std::uint32_t> decode_masks(std::string_view message, const StepInputs& step) {
  equal("the size of the masks that came", message.size(), step.mask_words * sizeof(std::uint32_t));
  std::vector<std::uint32_t> masks(step.mask_words);
  std::ranges::copy(message, reinterpret_cast<char*>(masks.data()));
  return masks;
}

}  // namespace tailrace
