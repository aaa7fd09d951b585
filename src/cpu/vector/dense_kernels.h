#pragma once

#include <algorithm>

#include "cpu/vector/math.h"

namespace tailrace::cpu {

/// GEMMs with weights that are floats, FP8 included, or int8.
template <typename Simd>
class DenseGemm {
 public:
  static constexpr DenseKernels kernels() { return {stage, multiply_few, multiply_one, pack_tile, multiply_many}; }

  /// Of the block's first output. `count` is whole vectors.
  static void read_weights(const WeightBlock& block, int first, int count, float* weights) {
    with_type(block, [&](auto type) {
      for (int i = 0; i < count; i += kLanes) {
        Simd::store(weights + i, load_weights<type()>(block.weights + (first + i) * size_of(type())));
      }
    });
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr bool kIsPaired = requires { &Simd::store_bf16; };
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kTileRows = Simd::kTileRows;
  static constexpr std::size_t kBlockOutputs = GemmLayout{kLanes}.block_outputs();
  static constexpr int kMostGemvRows = kTileRows / 2;
  static constexpr int kFewOutputs = 4;

  static void stage(const float* row, int inputs, float* staged) {
    make_then_put<kLanes>(
        round_up(inputs, kIsPaired ? 2 * kLanes : kLanes), [&](int i) { return load_first<Simd>(row + i, inputs - i); },
        [&](int i, Floats values) {
          if constexpr (kIsPaired) {
            Simd::store_bf16(staged + i / 2, values);
          } else {
            Simd::store(staged + i, values);
          }
        });
  }

  static void multiply_few(const WeightBlock& block, const float* rows, int count, float* sums) {
    const std::size_t stride = layout_of(block.inputs).padded_row();
    for (int first = 0; first < count; first += kMostGemvRows) {
      const int tile_rows = std::min(kMostGemvRows, count - first);
      Floats chains[kMostGemvRows * kBlockOutputs];
      with_type(block, [&](auto type) {
        with_constant<kMostGemvRows>(tile_rows, [&](auto constant_rows) {
#pragma GCC unroll 1
          for (std::size_t output = 0; output < kBlockOutputs; output += kFewOutputs) {
            dot_tile<type(), constant_rows()>(block, output, rows + first * stride, stride, chains + output);
          }
        });
      });
      for (std::size_t i = 0; i < tile_rows * kBlockOutputs; i += kLanes) {
        Simd::store(sums + first * kBlockOutputs + i, add_chains(chains + i));
      }
    }
  }

  [[gnu::flatten]] static float multiply_one(const WeightBlock& block, const float* row) {
    Floats chains = {};
    with_type(block, [&](auto type) {
      for_each_step<type(), 1>(block, 0, [&](std::size_t step, const auto& weights) {
        chains = Simd::multiply_add(Simd::load(row + step * kLanes), weights(0), chains);
      });
    });
    return sum_of_lanes<Simd>(chains);
  }

  static void pack_tile(const float* rows, int count, int inputs, float* packed) {
    const GemmLayout layout = layout_of(inputs);
    for (std::size_t step = 0; step < layout.steps(); ++step) {
      const auto load = [&](int row) { return Simd::load(rows + row * layout.padded_row() + step * kLanes); };
      for (int first = 0; first < count; first += kLanes) {
        store_chains([&](int row) { return first + row < count ? load(first + row) : Floats{}; },
                     packed + step * kTileRows + first, layout.tile_chain());
      }
    }
  }

  static void multiply_many(const WeightBlock* blocks, int block_count, const float* packed, int count, float* panels,
                            float* sums) {
    const GemmLayout layout = layout_of(blocks->inputs);
    for (int index = 0; index < block_count; ++index) {
      with_type(blocks[index], [&](auto type) { fill_panel<type()>(blocks[index], panels + index * layout.panel()); });
    }
    // This much of a tile stays in the first cache, and of the panels in the second.
    constexpr std::size_t kStepsAtOnce = 384;
    const int chains_at_once = static_cast<int>(std::clamp<std::size_t>(kStepsAtOnce / layout.steps(), 1, kLanes));
    const std::size_t stride = blocks->row_bytes * kBlockOutputs / (layout.padded_row() * ceil_div(count, kTileRows));
    std::size_t fetched = 0;
    for (int chain = 0; chain < kLanes; chain += chains_at_once) {
      const int chains = std::min(chains_at_once, kLanes - chain);
      for (int row = 0; row < count; row += kTileRows, fetched += stride * chains * layout.steps()) {
        for (int index = 0; index < block_count; ++index) {
          float* tile_sums = sums + (index * count + row) * kBlockOutputs;
          with_constant<kTileRows>(count - row, [&](auto tile_rows) {
            multiply_chains<tile_rows()>(layout, packed + row / kTileRows * layout.tile(),
                                         panels + index * layout.panel(), chain, chain + chains,
                                         {blocks[index].upcoming + fetched, stride}, tile_sums);
          });
        }
      }
    }
  }

  static constexpr GemmLayout layout_of(int inputs) { return {kLanes, kTileRows, inputs}; }

  template <typename Body>
  static void with_type(const WeightBlock& block, const Body& body) {
    if constexpr (!kIsPaired) {
      if (block.type == DType::f16) return body(std::integral_constant<DType, DType::f16>());
      if (block.type == DType::bf16) return body(std::integral_constant<DType, DType::bf16>());
      if (block.type == DType::f8_e4m3) return body(std::integral_constant<DType, DType::f8_e4m3>());
      if (block.type == kInt8Weights) return body(std::integral_constant<DType, kInt8Weights>());
    }
    body(std::integral_constant<DType, DType::f32>());
  }

  static constexpr std::size_t step_bytes(DType type) { return size_of(type) * kLanes; }

  template <DType Type>
  static Floats load_weights(const std::byte* source) {
    if constexpr (Type == DType::f32) return Simd::load(source);
    if constexpr (Type == DType::f16) return Simd::load_f16(source);
    if constexpr (Type == DType::f8_e4m3) return Simd::load_e4m3(source);
    if constexpr (Type == kInt8Weights) return Simd::load_int8(source);
    return Simd::load_bf16(source);
  }

  /// Calls `visit(step, weights)` for each vector of inputs; `weights(i)` gives those of output
  /// `first` + i. Outputs beyond the block's repeat its last.
  template <DType Type, int Outputs, typename Visit>
  static void for_each_step(const WeightBlock& block, int first, const Visit& visit) {
    const std::byte* rows[Outputs];
    for (int i = 0; i < Outputs; ++i) {
      rows[i] = block.weights + std::min(first + i, block.outputs - 1) * block.row_bytes;
    }
    const std::size_t whole_steps = block.inputs / kLanes;
    if constexpr (size_of(Type) == 1) {
      // Its inputs are whole vectors.
      const float* scales[Outputs];
      for (int i = 0; i < Outputs; ++i)
        scales[i] = block.scales.first + std::min(first + i, block.outputs - 1) * block.scales.stride;
      const int shift = block.scales.shift;
      for (std::size_t step = 0; step < whole_steps; ++step) {
        visit(step,
              [&](int i) { return load_weights<Type>(rows[i] + step * kLanes) * scales[i][step * kLanes >> shift]; });
      }
      return;
    }
    const std::size_t tail_bytes = block.inputs % kLanes * size_of(Type);
    // This comes first, since a call would spill the visitor's sums.
    std::byte tails[Outputs][step_bytes(Type)];
    for (int i = 0; i < Outputs && tail_bytes > 0; ++i) {
      __builtin_memset(tails[i], 0, step_bytes(Type));
      __builtin_memcpy(tails[i], rows[i] + whole_steps * step_bytes(Type), tail_bytes);
    }
    for (std::size_t step = 0; step < whole_steps; ++step) {
      visit(step, [&](int i) { return load_weights<Type>(rows[i] + step * step_bytes(Type)); });
    }
    if (tail_bytes > 0) visit(whole_steps, [&](int i) { return load_weights<Type>(tails[i]); });
  }

  /// Lane i is the sum of the lanes of `chains[i]`, first to last.
  static Floats add_chains(const Floats* chains) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = chains[i];
    Simd::transpose(square);
#pragma GCC unroll 16
    for (int i = 1; i < kLanes; ++i) square[0] += square[i];
    return square[0];
  }

  template <DType Type, int Rows>
  [[gnu::flatten, gnu::noinline]] static void dot_tile(const WeightBlock& block, int first, const float* rows,
                                                       std::size_t stride, Floats* results) {
    // The next tile's weights are fetched as one stream, which memory serves fastest.
    const bool is_last = first + kFewOutputs >= block.outputs;
    const std::byte* upcoming = is_last ? block.upcoming : block.weights + (first + kFewOutputs) * block.row_bytes;
    const std::size_t stride_ahead = block.row_bytes * kFewOutputs / layout_of(block.inputs).steps();
    Floats chains[Rows][kFewOutputs] = {};
    for_each_step<Type, kFewOutputs>(block, first, [&](std::size_t step, const auto& weights) {
      for (std::size_t byte = 0; byte < kFewOutputs * step_bytes(Type); byte += kLineBytes) {
        __builtin_prefetch(upcoming + step * stride_ahead + byte, 0, 2);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kFewOutputs; ++i) {
        const Floats factor = weights(i);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          chains[row][i] = Simd::multiply_add(Simd::load(rows + row * stride + step * kLanes), factor, chains[row][i]);
        }
      }
    });
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kFewOutputs; ++i) {
        results[row * kBlockOutputs + i] = chains[row][i];
      }
    }
  }

  /// Stores lane c of all the vectors `vector_of(0)`, `vector_of(1)`, ... as one vector in chain c.
  template <typename VectorOf>
  static void store_chains(const VectorOf& vector_of, float* destination, std::size_t chain_stride) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = vector_of(i);
    Simd::transpose(square);
#pragma GCC unroll 16
    for (int chain = 0; chain < kLanes; ++chain) Simd::store(destination + chain * chain_stride, square[chain]);
  }

  template <DType Type>
  [[gnu::flatten, gnu::noinline]] static void fill_panel(const WeightBlock& block, float* panel) {
    const std::size_t chain_stride = layout_of(block.inputs).panel_chain();
#pragma GCC unroll 1
    for (int first = 0; first <= kLanes; first += kLanes) {
      for_each_step<Type, kLanes>(block, first, [&](std::size_t step, const auto& weights) {
        store_chains(weights, panel + step * kBlockOutputs + first, chain_stride);
      });
    }
  }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_chains(GemmLayout layout, const float* packed,
                                                              const float* panel, int first_chain, int end_chain,
                                                              Lookahead ahead, float* sums) {
#pragma GCC unroll 1
    for (int chain = first_chain; chain < end_chain; ++chain) {
      const float* rows = packed + chain * layout.tile_chain();
      const float* weights = panel + chain * layout.panel_chain();
      const float* end = weights + layout.steps() * kBlockOutputs;
      Tile<Floats, Rows> tile;
#pragma GCC unroll 1
      do {
        fetch(ahead);
        const Floats low = Simd::load(weights);
        const Floats high = Simd::load(weights + kLanes);
        tile.for_each([&](Floats& sum, int row, int column) {
          sum = Simd::multiply_add(Simd::splat(rows[row]), column == 0 ? low : high, sum);
        });
        rows += kTileRows;
        weights += kBlockOutputs;
      } while (weights != end);
      if (chain > 0) {
        tile.for_each(
            [&](Floats& sum, int row, int column) { sum += Simd::load(sums + row * kBlockOutputs + column); });
      }
      tile.for_each([&](Floats sum, int row, int column) { Simd::store(sums + row * kBlockOutputs + column, sum); });
      forget_memory();
    }
  }
};

}  // namespace tailrace::cpu
