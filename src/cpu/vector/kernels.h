#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "cpu/logit_summary.h"
#include "cpu/row_norm.h"

// The line between code that is compiled once and the kernels, which are compiled for each instruction set.
// A kernel runs on one thread and calls no library function that another file might share.
//
// Every product adds in one order, so that a row's bits never depend on its batch: input i belongs to chain
// i % lanes, each chain is a run of fused multiply-adds from zero, and the chains are added first to last. With few
// rows the chains are a vector's lanes. With many, outputs are the lanes and the chains come one after another.
namespace tailrace::cpu {

/// A register tile is this many rows by two vectors.
inline constexpr int kTileRows = 6;

enum class Encoding : std::uint8_t { f32, f16, bf16, nibbles };

/// A weight is nibble * scale + offset.
struct GroupScale {
  float scale = 0;
  float offset = 0;
};

/// Up to two vectors' worth of a matrix's outputs, each a row of weights.
struct WeightBlock {
  Encoding encoding = Encoding::f32;
  int outputs = 0;
  int inputs = 0;
  int group_size = 0;
  const std::byte* weights = nullptr;
  /// From one output's weights to the next's.
  std::size_t row_bytes = 0;
  /// For nibbles: [outputs, groups].
  const GroupScale* scales = nullptr;
  const float* biases = nullptr;
};

/// The sizes, in floats, of what products keep in scratch memory.
struct ProductLayout {
  int lanes = 0;
  int inputs = 0;

  constexpr std::size_t block_outputs() const { return 2 * static_cast<std::size_t>(lanes); }
  constexpr std::size_t steps() const { return ceil_div(inputs, lanes); }
  /// A row of inputs, filled up with zeros.
  constexpr std::size_t padded_row() const { return steps() * lanes; }
  /// One chain of a tile of rows, step by step. The last step's store spills over.
  constexpr std::size_t tile_chain() const { return steps() * kTileRows + lanes; }
  /// One chain of all the tiles.
  constexpr std::size_t packed_chain(int rows) const { return tile_chain() * ceil_div(rows, kTileRows); }
  /// One chain of a block's weights. The spare step keeps chains off the same cache sets.
  constexpr std::size_t panel_chain() const { return (steps() + 1) * block_outputs(); }
};

/// What adds up to a block's products.
struct BlockTerms {
  /// [rows, block_outputs].
  const float* sums = nullptr;
  const float* biases = nullptr;
  /// Null, or rows that lie as the destination's do.
  const float* addends = nullptr;
};

/// A block's products on their way to the output.
struct BlockResult {
  BlockTerms terms;
  /// Set for a gated matrix, whose `terms` are the gate's.
  BlockTerms up;
  Activation activation = Activation::none;
  /// Null, or one for each output.
  const float* scales = nullptr;
  int rows = 0;
  int outputs = 0;
  bool accumulate = false;
  float* destination = nullptr;
  std::size_t destination_stride = 0;
};

/// One query's progress through its keys.
struct SoftmaxState {
  /// How many of its sequence's tokens it sees.
  int visible = 0;
  float largest = 0;
  float mass = 0;
};

/// Queries that share a KV head, and one page of it.
struct PageVisit {
  int count = 0;
  int head_size = 0;
  int padded_head_size = 0;
  /// [count, padded_head_size], already scaled. No query sees fewer tokens than the one before.
  const float* queries = nullptr;
  SoftmaxState* states = nullptr;
  /// [count, padded_head_size]: the weighted sums of values so far.
  float* sums = nullptr;
  int first_token = 0;
  /// [head_size, kPageTokens].
  const float* keys = nullptr;
  /// [kPageTokens, padded_head_size].
  const float* values = nullptr;
};

struct Kernels {
  const char* name;
  int lanes;

  void (*normalize)(const float* input, const RowNorm& norm, int width, float* output);
  /// Reads the weights once for every few of the padded `rows`, converting them in registers.
  void (*multiply_few)(const WeightBlock& block, const float* rows, int count, float* sums);
  /// Rearranges one tile of padded rows into chains that lie `chain_stride` apart.
  void (*pack_tile)(const float* rows, int count, int inputs, float* packed, std::size_t chain_stride);
  /// Converts the weights into `panel`, then multiplies all `count` packed rows by it.
  void (*multiply_many)(const WeightBlock& block, const float* packed, int count, float* panel, float* sums);
  void (*finish)(const BlockResult& result);
  void (*attend_page)(const PageVisit& visit);
  SummarizeLogits summarize_logits;
};

extern const Kernels kAvx2Kernels;

}  // namespace tailrace::cpu
