#pragma once

#include <span>
#include <vector>

#include "layers/placement.h"
#include "models/model.h"
#include "quantize/recipe.h"
#include "quantize/workbench.h"

namespace tailrace {

/// Whole calibration samples that run as one batch.
struct SampleChunk {
  /// Among the rows of all samples.
  int first_row = 0;
  LoraRows lora;
  Batch batch;
  std::vector<Buffer> memory;
  /// For each level of DeepStack, the rows that `BatchRow::embedding_row` counts. They wait in host memory.
  std::vector<std::vector<float>> deepstack;

  Rows of(const Rows& all) const { return all.slice(first_row, batch.row_count); }
};

/// How samples are dealt into chunks.
struct ChunkPlan {
  /// Throws InvalidArgumentError if there are more tokens than an int counts.
  explicit ChunkPlan(std::span<const CalibrationSample> samples);

  std::vector<std::span<const CalibrationSample>> chunks;
  int total_rows = 0;
  /// The most in any chunk.
  int rows = 1;
  int sequences = 1;
  int pages = 1;
};

/// For a chunk, before any sublayer has declared itself. The cache holds one layer.
Needs chunk_needs(const ChunkPlan& plan, const DecoderSpec& decoder);

/// Makes the chunks, and writes the rows that enter the first layer, those of images included, to `residual`.
std::vector<SampleChunk> embed_samples(Workbench& bench, const Placement& placement, const Model& model,
                                       const ChunkPlan& plan, const Rows& residual);

}  // namespace tailrace
