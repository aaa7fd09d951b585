#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/logit_summary.h"
#include "cpu/row_norm.h"
#include "cpu/vector/layouts.h"

// The line between code that is compiled once and the kernels, which are compiled for each instruction set.
// A kernel runs on one thread and calls no library function that another file might share.
//
// Every GEMM adds in one order, so that a row's bits never depend on its batch. Integer sums are exact, and are
// added up group by group. In a GEMM of floats, input i belongs to chain i % lanes, each chain is a run of fused
// multiply-adds from zero, and the chains are added first to last. In a GEMV the chains are a vector's lanes. With
// many, outputs are the lanes and the chains come one after another.
namespace tailrace::cpu {

inline constexpr int kMostLanes = 16;

/// E4M3's bits, moved under f16's wider exponent, read as this many times too small, subnormals included.
inline constexpr float kE4m3Shortfall = 256;

/// As the type of a WeightBlock.
inline constexpr DType kInt8Weights = DType::other;

/// Of 8-bit weights; FP8's are times kE4m3Shortfall. That of an output's input i is `first[output * stride + (i >>
/// shift)]`.
struct WeightScales {
  const float* first = nullptr;
  std::size_t stride = 0;
  int shift = 0;
};

/// Up to two vectors' worth of a dense matrix's outputs, each a row of weights. Kernels of pairs see two bf16 inputs as
/// one of f32.
struct WeightBlock {
  DType type = DType::f32;
  int outputs = 0;
  int inputs = 0;
  const std::byte* weights = nullptr;
  /// From one output's weights to the next's.
  std::size_t row_bytes = 0;
  /// The weights of a block to fetch meanwhile.
  const std::byte* upcoming = nullptr;
  WeightScales scales = {};
};

/// The sizes, in floats, of what GEMMs of floats keep in scratch memory.
struct GemmLayout {
  int lanes = 0;
  int tile_rows = 0;
  int inputs = 0;

  constexpr std::size_t block_outputs() const { return 2 * static_cast<std::size_t>(lanes); }
  constexpr std::size_t steps() const { return ceil_div(inputs, lanes); }
  /// A row of inputs, filled up with zeros.
  constexpr std::size_t padded_row() const { return steps() * lanes; }
  /// One chain of a tile of rows, step by step. The last step's store spills over.
  constexpr std::size_t tile_chain() const { return steps() * tile_rows + lanes; }
  constexpr std::size_t tile() const { return tile_chain() * lanes; }
  /// One chain of a block's weights. The spare step keeps chains off the same cache sets.
  constexpr std::size_t panel_chain() const { return (steps() + 1) * block_outputs(); }
  constexpr std::size_t panel() const { return panel_chain() * lanes; }
};

/// What turns one row's integer sums over one group of inputs into floats.
struct RowFactors {
  float scale = 0;
  /// Of the group's rounded values.
  float negated_sum = 0;
};

/// The inputs of one chunk of a row that are so much larger than the rest that they would spoil their rounding. They
/// are multiplied as floats.
struct Spikes {
  /// Any more are rounded with their groups.
  static constexpr int kMost = 255;

  std::uint16_t count = 0;
  std::uint16_t inputs[kMost] = {};
  float values[kMost] = {};
};

/// Where one chunk of one row of a tile goes once it is rounded.
struct RoundedRow {
  std::byte* units = nullptr;
  RowFactors* factors = nullptr;
  Spikes* spikes = nullptr;
  int tile_rows = 0;
};

/// Memory to fetch meanwhile, `stride` bytes further on at each step.
struct Lookahead {
  const std::byte* start = nullptr;
  std::size_t stride = 0;
};

/// One chunk of a tile of rounded rows, times one block of weights.
struct NibbleTile {
  int rows = 0;
  int inputs = 0;
  int group_size = 0;
  const std::byte* units = nullptr;
  /// [groups, rows].
  const RowFactors* factors = nullptr;
  /// One for each row.
  const Spikes* spikes = nullptr;
  /// As NibbleLayout says.
  const std::byte* weights = nullptr;
  /// Memory to fetch meanwhile, and how many bytes of it with each unit.
  const std::byte* upcoming = nullptr;
  std::size_t unit_fetch = 0;
  /// [rows, block_outputs], which the products are added to, unless `is_first`.
  float* sums = nullptr;
  bool is_first = false;
  /// Of FP4 weights, as in StoredMatrix.
  float global_scale = 1;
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
  Gating gating = Gating::silu;
  Activation activation = Activation::none;
  /// Null, or one for each output.
  const float* scales = nullptr;
  int rows = 0;
  int outputs = 0;
  bool accumulate = false;
  float* destination = nullptr;
  std::size_t destination_stride = 0;
};

/// One query's progress through its keys. Scores are in powers of two.
struct alignas(kLineBytes) SoftmaxState {
  /// To be added up at the end.
  float masses[kMostLanes] = {};
  /// It sees its sequence's tokens before number `visible`, bar the first `hidden`.
  int visible = 0;
  int hidden = 0;
  /// From its integer products to scores.
  float scale = 0;
  /// The score whose mass is 1.
  float reference = 0;
};

/// Queries that share a KV head, and one page of it.
struct PageVisit {
  int count = 0;
  PageLayout layout;
  /// Tile after tile, all full but the last. No query's tokens start or end before the previous one's.
  const std::byte* queries = nullptr;
  SoftmaxState* states = nullptr;
  /// [count, layout.width]: the weighted sums of values so far.
  float* sums = nullptr;
  int first_token = 0;
  const std::byte* page = nullptr;
  /// The page to fetch meanwhile.
  const std::byte* next_page = nullptr;
  /// Of the pages' integers. Fewer than 16 are first written to `widened`, which has room for a page of 16.
  int bits = 16;
  std::byte* widened = nullptr;
};

struct DenseKernels {
  /// Writes a row as the others take it, filled up to whole vectors. `staged` may be `row`.
  void (*stage)(const float* row, int inputs, float* staged);
  /// Reads the weights once for every few of the staged `rows`, converting them in registers.
  void (*multiply_few)(const WeightBlock& block, const float* rows, int count, float* sums);
  /// The same sum, for the block's first output and one staged row.
  float (*multiply_one)(const WeightBlock& block, const float* row);
  /// Rearranges one tile of staged rows into chains.
  void (*pack_tile)(const float* rows, int count, int inputs, float* packed);
  /// Converts each of the `blocks` into a panel, then multiplies all `count` packed rows by them.
  void (*multiply_many)(const WeightBlock* blocks, int block_count, const float* packed, int count, float* panels,
                        float* sums);
};

struct Kernels {
  const char* name;
  int lanes;
  /// The most rows in a register tile: of floats or 16-bit integers, and with 4-bit weights.
  int tile_rows;
  int nibble_rows;

  void (*normalize)(const float* input, const RowNorm& norm, int width, float* output);
  SummarizeLogits summarize_logits;
  void (*finish)(const BlockResult& result);

  DenseKernels floats;
  /// Null, or faster ones for bf16 weights, which round the rows to bf16 too.
  const DenseKernels* bf16_pairs;

  /// Rounds `group_size` weights of the block's first output, from input `first` on, to a byte each from 0 to 15,
  /// after taking off the row `centre`. Returns their word of NibbleLayout.
  std::uint32_t (*round_to_nibbles)(const WeightBlock& block, const float* centre, int first, int group_size,
                                    std::uint8_t* levels);
  /// The magnitude above which an input of this row is a spike. It is not finite if any input is not.
  float (*spike_threshold)(const float* row, int inputs);
  /// Takes the spikes out of a chunk of a row, and rounds each group of the rest to 8 bits.
  void (*round_to_bytes)(const float* chunk, int inputs, int group_size, float threshold, const RoundedRow& rounded);
  void (*multiply_nibbles)(const NibbleTile& tile);
  void (*multiply_fp4)(const NibbleTile& tile);

  /// Rounds a head, filled up to a multiple of kUnitShorts, to 16 bits, and returns its scale.
  float (*round_to_shorts)(const float* values, int count, std::byte* units, std::size_t unit_stride);
  void (*attend_page)(const PageVisit& visit);

  constexpr int block_outputs() const { return 2 * lanes; }
};

extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const DenseKernels kAvx512Bf16Kernels;
extern const Kernels kNeonKernels;

}  // namespace tailrace::cpu
