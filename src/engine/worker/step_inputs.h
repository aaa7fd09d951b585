#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/device.h"
#include "engine/scheduler/limits.h"
#include "layers/decoder_spec.h"

namespace tailrace {

/// The worst step, padding included.
struct StepCapacity {
  StepCapacity(const DeviceSizes& device, const DecoderShape& shape, const SchedulerLimits& limits);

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
  /// Each output row's chosen token, then all the lists of likeliest tokens.
  std::size_t result_bytes() const;
  /// Of `Batch::slot_tokens`.
  std::size_t slot_bytes() const { return round_up(sequences * sizeof(std::int32_t), 16); }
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
  // With the rows and sequences, these two decide the `InputLayout`.
  std::size_t page_entries = 0;
  int outputs = 0;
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

/// Where a step's inputs lie in their one buffer, the rows being first. The batch's own parts lead, so that their
/// addresses follow from the counts of rows and sequences alone, as a CUDA graph needs.
struct InputLayout {
  InputLayout(std::size_t row_count, std::size_t sequence_count, std::size_t page_count, std::size_t output_count);
  explicit InputLayout(const StepInputs& step)
      : InputLayout(step.rows, step.sequences, step.page_entries, step.outputs) {}

  std::size_t sequences;
  std::size_t pages;
  std::size_t output_rows;
  std::size_t sample_rows;
  std::size_t biases;
};

template <typename Value>
Value* at(const Buffer& buffer, std::size_t offset = 0) {
  return reinterpret_cast<Value*>(buffer.get() + offset);
}

}  // namespace tailrace
