#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/device.h"
#include "device/drafting.h"
#include "engine/scheduler/limits.h"
#include "layers/decoder_spec.h"

namespace tailrace {

/// The worst step, padding included.
struct StepCapacity {
  /// `drafting` is a learned drafter's `most_drafting_sequences`, or 0.
  StepCapacity(const DeviceSizes& device, const DecoderShape& shape, const SchedulerLimits& limits, int drafting = 0);

  int drafting_sequences;
  /// Of a step that has drafts.
  int draft_rows;
  /// Also the most rows that draw.
  int sequences;
  int rows;
  int logit_rows;
  int vocabulary;
  int hidden_size;
  int page_columns;
  std::size_t page_entries;
  std::size_t biases;
  TileLimits tiles;

  /// The masks end the inputs' buffer, and are uploaded apart, once the layers are under way.
  std::size_t mask_offset() const;
  std::size_t input_bytes() const;
  /// Each sequence's outcome, each output row's chosen token, and then all the lists of likeliest tokens.
  std::size_t result_bytes() const;
  std::size_t slot_bytes() const { return sequences * sizeof(Slot); }
  /// In which a learned drafter's drafts reach every rank. With no memory.
  Rows drafts() const { return {nullptr, DType::f32, drafting_sequences, kDraftRowWidth}; }
};

/// Output rows that go through the head together, and their range of `StepInputs::biases`.
struct HeadPass {
  int first_output = 0;
  int outputs = 0;
  std::size_t first_bias = 0;
  std::size_t biases = 0;
};

/// All that a rank above 0 needs for a step. It holds no pointer, so it can go to another process.
struct StepInputs {
  // As in `Batch`.
  int rows = 0;
  int sequences = 0;
  int decode_count = 0;
  int decode_width = 1;
  // With the rows and sequences, these three decide the `InputLayout`.
  std::size_t page_entries = 0;
  int outputs = 0;
  int script_tokens = 0;
  /// 1 if a learned drafter proposes at the step's end.
  int runs_drafter = 0;
  /// The size of the masks, which are sent after this if there are any.
  std::size_t mask_words = 0;
  /// What the tower encodes first: single tiles, or whole pictures.
  std::vector<TileGrid> tiles;
  /// Rows of embeddings that requests brought, which rank 0 alone is given.
  int embedding_rows = 0;
  /// Rows that take an image's features.
  int image_rows = 0;
  std::vector<HeadPass> passes;
  /// They also end the inputs, unless there are more than `StepCapacity::biases`.
  std::vector<LogitBias> biases;
  std::vector<std::byte> inputs;
};

/// Where a step's inputs lie in their one buffer, the rows being first. A CUDA graph needs addresses that follow from
/// the counts of rows, sequences and outputs alone. So the parts after the pages are indexed from where those start.
struct InputLayout {
  InputLayout(std::size_t row_count, std::size_t sequence_count, std::size_t output_count, std::size_t page_count,
              std::size_t script_count);
  explicit InputLayout(const StepInputs& step)
      : InputLayout(step.rows, step.sequences, step.outputs, step.page_entries, step.script_tokens) {}

  int first_script_token() const { return static_cast<int>((script - pages) / sizeof(std::int32_t)); }
  int first_bias() const { return static_cast<int>((biases - pages) / sizeof(LogitBias)); }

  std::size_t sequences;
  std::size_t slot_uses;
  std::size_t output_rows;
  std::size_t sample_rows;
  std::size_t pages;
  std::size_t script;
  std::size_t biases;
};

/// Where the chosen tokens start among the results of so many sequences.
inline std::size_t chosen_offset(std::size_t sequences) { return round_up(sequences * sizeof(Slot), 16); }

template <typename Value>
Value* at(const Buffer& buffer, std::size_t offset = 0) {
  return reinterpret_cast<Value*>(buffer.get() + offset);
}

}  // namespace tailrace
