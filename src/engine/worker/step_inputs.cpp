#include "engine/worker/step_inputs.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "engine/memory_plan.h"
#include "engine/requests/request.h"

namespace tailrace {
namespace {

// Room for a usual number of bans and biases in every sequence, and for the whole vocabulary in any one.
constexpr std::size_t kBiasesPerSequence = 32;

/// The offset at which the part after an array starts.
template <typename Value>
std::size_t after(std::size_t offset, std::size_t count) {
  return round_up(offset + count * sizeof(Value), 16);
}

int most_draft_rows(const DeviceSizes& device, const SchedulerLimits& limits) {
  if (limits.max_drafts == 0) return 0;
  return std::min(kMaxDraftRows, device.padded_decode_count(limits.sequences * (1 + limits.max_drafts)));
}

}  // namespace

InputLayout::InputLayout(std::size_t row_count, std::size_t sequence_count, std::size_t output_count,
                         std::size_t page_count, std::size_t script_count)
    : sequences(after<BatchRow>(0, row_count)),
      slot_uses(after<BatchSequence>(sequences, sequence_count)),
      output_rows(after<SlotUse>(slot_uses, sequence_count)),
      sample_rows(after<std::int32_t>(output_rows, output_count)),
      pages(after<SampleRow>(sample_rows, output_count)),
      script(after<std::int32_t>(pages, page_count)),
      biases(after<std::int32_t>(script, script_count)) {}

StepCapacity::StepCapacity(const DeviceSizes& device, const DecoderShape& shape, const SchedulerLimits& limits,
                           int drafting)
    : drafting_sequences(drafting),
      draft_rows(drafting > 0 ? kMaxDraftRows : most_draft_rows(device, limits)),
      sequences(std::max(device.padded_decode_count(limits.sequences), draft_rows)),
      rows(std::max(limits.sequences + limits.prompt_rows, sequences)),
      logit_rows(std::min(rows, kMaxLogitRows)),
      vocabulary(shape.vocabulary),
      hidden_size(shape.hidden_size),
      page_columns(1 + limits.tables()),
      page_entries(static_cast<std::size_t>(limits.sequences) * ceil_div(limits.session_len, kPageTokens) *
                   page_columns),
      biases(vocabulary + kBiasesPerSequence * limits.sequences),
      tiles(limits.tiles) {}

std::size_t StepCapacity::mask_offset() const {
  return after<LogitBias>(
      InputLayout(rows, sequences, rows, page_entries, std::size_t{kScriptTokens} * sequences).biases, biases);
}

std::size_t StepCapacity::input_bytes() const {
  return after<std::uint32_t>(mask_offset(), static_cast<std::size_t>(sequences) * mask_words(vocabulary));
}

std::size_t StepCapacity::result_bytes() const {
  const std::size_t top = static_cast<std::size_t>(sequences) * std::min(kMaxTopLogprobs, vocabulary);
  return after<TokenLogprob>(chosen_offset(sequences), (1 + kPromptTopRoom) * static_cast<std::size_t>(rows) + top);
}

}  // namespace tailrace
