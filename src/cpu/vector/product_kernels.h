#pragma once

#include <algorithm>

#include "cpu/vector/activations.h"
#include "cpu/vector/math.h"

namespace tailrace::cpu {

template <typename Simd>
class ProductKernels {
 public:
  static void multiply_few(const WeightBlock& block, const float* rows, int count, float* sums) {
    const std::size_t stride = ProductLayout{kLanes, block.inputs}.padded_row();
    with_encoding(block, [&](auto encoding) {
      for (int output = 0; output < std::min(block.outputs, kFewSpacing); ++output) {
        for (int row = 0; row < count; row += kFewRows) {
          with_constant<kFewRows>(count - row, [&](auto tile_rows) {
            dot_tile<encoding(), tile_rows()>(block, output, rows + row * stride, stride,
                                              sums + row * kBlockOutputs + output);
          });
        }
      }
    });
  }

  static void pack_tile(const float* rows, int count, int inputs, float* packed, std::size_t chain_stride) {
    static_assert(kTileRows <= kLanes);
    const ProductLayout layout{kLanes, inputs};
    for (std::size_t step = 0; step < layout.steps(); ++step) {
      const auto load = [&](int row) { return Simd::load(rows + row * layout.padded_row() + step * kLanes); };
      store_chains([&](int row) { return row < count ? load(row) : Floats{}; }, packed + step * kTileRows,
                   chain_stride);
    }
  }

  static void multiply_many(const WeightBlock& block, const float* packed, int count, float* panel, float* sums) {
    const ProductLayout layout{kLanes, block.inputs};
    with_encoding(block, [&](auto encoding) { fill_panel<encoding()>(block, panel); });
    // The block that follows in memory is most likely the next, and arrives while this one is multiplied.
    const std::size_t block_bytes = block.row_bytes * kBlockOutputs;
    const std::byte* upcoming = block.weights + block_bytes;
    const std::size_t lines_a_tile = ceil_div(block_bytes, kLineBytes * kLanes * ceil_div(count, kTileRows));
    for (int chain = 0; chain < kLanes; ++chain) {
      for (int row = 0; row < count; row += kTileRows) {
        for (std::size_t line = 0; line < lines_a_tile; ++line, upcoming += kLineBytes) {
          __builtin_prefetch(upcoming, 0, 2);
        }
        with_constant<kTileRows>(count - row, [&](auto tile_rows) {
          add_chain<tile_rows()>(packed, panel + chain * layout.panel_chain(), layout.steps(), chain == 0,
                                 sums + row * kBlockOutputs);
        });
        packed += layout.tile_chain();
      }
    }
  }

  [[gnu::flatten]] static void finish(const BlockResult& result) {
    for (int row = 0; row < result.rows; ++row) {
      for (int output = 0; output < result.outputs; output += kLanes) {
        const int count = result.outputs - output;
        const std::size_t place = row * result.destination_stride + output;
        const auto total = [&](const BlockTerms& terms) {
          const Floats biased = load_first<Simd>(terms.sums + row * kBlockOutputs + output, count) +
                                load_first<Simd>(terms.biases + output, count);
          return terms.addends == nullptr ? biased : biased + load_first<Simd>(terms.addends + place, count);
        };
        Floats values = activate<Simd>(result.activation, total(result.terms));
        if (result.up.sums != nullptr) values = times_sigmoid<Simd>(values, values) * total(result.up);
        if (result.scales != nullptr) values *= load_first<Simd>(result.scales + output, count);
        float* destination = result.destination + place;
        if (result.accumulate) values += load_first<Simd>(destination, count);
        store_first<Simd>(destination, count, values);
      }
    }
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr std::size_t kBlockOutputs = ProductLayout{kLanes}.block_outputs();
  static constexpr int kFewRows = 3;
  static constexpr int kFewOutputs = 4;
  /// A tile's outputs lie this far apart, because memory serves several long streams faster than one.
  static constexpr int kFewSpacing = kBlockOutputs / kFewOutputs;
  static constexpr std::size_t kLineBytes = 64;

  template <typename Body>
  static void with_encoding(const WeightBlock& block, const Body& body) {
    with_constant<static_cast<int>(Encoding::nibbles) + 1>(static_cast<int>(block.encoding) + 1, [&](auto number) {
      body(std::integral_constant<Encoding, static_cast<Encoding>(number() - 1)>());
    });
  }

  static constexpr std::size_t step_bytes(Encoding encoding) {
    if (encoding == Encoding::nibbles) return kLanes / 2;
    return (encoding == Encoding::f32 ? sizeof(float) : sizeof(std::uint16_t)) * kLanes;
  }

  template <Encoding E>
  static Floats load_weights(const std::byte* source) {
    if constexpr (E == Encoding::f32) return Simd::load(source);
    if constexpr (E == Encoding::f16) return Simd::load_f16(source);
    if constexpr (E == Encoding::bf16) return Simd::load_bf16(source);
    return Simd::load_nibbles(source);
  }

  /// Calls `visit(step, weights)` for each vector of inputs; `weights(i)` gives those of output
  /// `first` + i * `spacing`. Outputs beyond the block's repeat its last.
  template <Encoding E, int Outputs, typename Visit>
  static void for_each_step(const WeightBlock& block, int first, int spacing, const Visit& visit) {
    const auto output_of = [&](int i) {
      return static_cast<std::size_t>(std::min(first + i * spacing, block.outputs - 1));
    };
    const std::byte* rows[Outputs];
    for (int i = 0; i < Outputs; ++i) rows[i] = block.weights + output_of(i) * block.row_bytes;
    const std::size_t whole_steps = block.inputs / kLanes;

    if constexpr (E == Encoding::nibbles) {
      const std::size_t groups = block.inputs / block.group_size;
      const std::size_t group_steps = block.group_size / kLanes;
      for (std::size_t group = 0; group < groups; ++group) {
        Floats scales[Outputs];
        Floats offsets[Outputs];
#pragma GCC unroll 16
        for (int i = 0; i < Outputs; ++i) {
          scales[i] = Simd::splat(block.scales[output_of(i) * groups + group].scale);
          offsets[i] = Simd::splat(block.scales[output_of(i) * groups + group].offset);
        }
        for (std::size_t step = group * group_steps; step < (group + 1) * group_steps; ++step) {
          visit(step, [&](int i) {
            return Simd::multiply_add(load_weights<E>(rows[i] + step * step_bytes(E)), scales[i], offsets[i]);
          });
        }
      }
    } else {
      for (std::size_t step = 0; step < whole_steps; ++step) {
        visit(step, [&](int i) { return load_weights<E>(rows[i] + step * step_bytes(E)); });
      }
      const std::size_t done = whole_steps * step_bytes(E);
      const std::size_t tail_bytes = block.inputs % kLanes * (step_bytes(E) / kLanes);
      if (tail_bytes == 0) return;
      std::byte tails[Outputs][step_bytes(E)] = {};
      for (int i = 0; i < Outputs; ++i) __builtin_memcpy(tails[i], rows[i] + done, tail_bytes);
      visit(whole_steps, [&](int i) { return load_weights<E>(tails[i]); });
    }
  }

  template <Encoding E, int Rows>
  [[gnu::flatten, gnu::noinline]] static void dot_tile(const WeightBlock& block, int first, const float* rows,
                                                       std::size_t stride, float* sums) {
    // Streams are too short for the hardware's prefetcher, so they take turns to fetch their part of the next block.
    const std::byte* upcoming = block.weights + (first + kBlockOutputs) * block.row_bytes;
    const std::size_t stream_bytes = kFewSpacing * block.row_bytes;
    Floats chains[Rows][kFewOutputs] = {};
    for_each_step<E, kFewOutputs>(block, first, kFewSpacing, [&](std::size_t step, const auto& weights) {
      for (std::size_t byte = 0; byte < kFewOutputs * step_bytes(E); byte += kLineBytes) {
        __builtin_prefetch(upcoming + step % kFewOutputs * stream_bytes + step * step_bytes(E) + byte, 0, 2);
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
        sums[row * kBlockOutputs + i * kFewSpacing] = sum_of_lanes<Simd>(chains[row][i]);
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

  template <Encoding E>
  [[gnu::flatten, gnu::noinline]] static void fill_panel(const WeightBlock& block, float* panel) {
    const std::size_t chain_stride = ProductLayout{kLanes, block.inputs}.panel_chain();
    for (int first = 0; first <= kLanes; first += kLanes) {
      for_each_step<E, kLanes>(block, first, 1, [&](std::size_t step, const auto& weights) {
        store_chains(weights, panel + step * kBlockOutputs + first, chain_stride);
      });
    }
  }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void add_chain(const float* packed, const float* panel, std::size_t steps,
                                                        bool is_first, float* sums) {
    Tile<Simd, Rows> tile;
    tile.multiply(packed, 1, kTileRows, panel, kBlockOutputs, steps);
    tile.for_each([&](Floats chain, int row, int column) {
      float* sum = sums + row * kBlockOutputs + column;
      Simd::store(sum, is_first ? chain : Simd::load(sum) + chain);
    });
  }
};

}  // namespace tailrace::cpu
