#pragma once

#include "cpu/vector/math.h"

namespace tailrace::cpu {

/// GEMMs of 16-bit integers, which x86 multiplies at up to twice the rate of floats.
///
/// A run is scaled by its length as a vector, not by its peak. By Cauchy and Schwarz a dot product of two then fits in
/// 32 bits, and each value keeps about as many bits as it would in f16.
template <typename Simd>
class ShortKernels {
 public:
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kBlockOutputs = 2 * kLanes;
  /// Of a block's columns, in one step.
  static constexpr std::size_t kBlockBytes = kStepBytes * kBlockOutputs;
  /// Leaves room for every value to round upwards.
  static constexpr float kLargest = 32700;

  [[gnu::noinline]] static float round_to_shorts(const float* values, int count, std::byte* units,
                                                 std::size_t unit_stride) {
    Floats squares = {};
    for (int i = 0; i < count; i += kLanes) {
      squares = Simd::multiply_add(Simd::load(values + i), Simd::load(values + i), squares);
    }
    // Squares that underflowed must not leave a length that is too short. NaN and infinity reach the scale.
    constexpr float kLeastSquare = 1e-30F;
    const float scale = __builtin_sqrtf(fast_sum<Simd>(squares) + kLeastSquare) / kLargest;
    const float inverse = 1 / scale;
    make_then_put<kLanes>(
        count, [&](int i) { return Simd::round(Simd::load(values + i) * inverse); },
        [&](int i, Ints rounded) { store_in_units(rounded, i, units, unit_stride); });
    return scale;
  }

  static void store_in_units(Ints values, std::size_t first, std::byte* units, std::size_t unit_stride) {
    Simd::store_shorts(units + first / kUnitShorts * unit_stride + first % kUnitShorts * sizeof(std::int16_t), values);
  }

  /// A tile of rows times a block of columns. With `column_scales` it overwrites the sums, and without it adds to them.
  struct BlockGemm {
    int rows = 0;
    int unit_count = 0;
    const std::byte* units = nullptr;
    const std::byte* steps = nullptr;
    const float* row_scales = nullptr;
    const float* column_scales = nullptr;
    float* sums = nullptr;
    std::size_t sum_stride = 0;
  };

  static void multiply_block(const BlockGemm& gemm, Lookahead& ahead) {
    with_constant<Simd::kTileRows>(gemm.rows, [&](auto rows) { multiply_rows<rows()>(gemm, ahead); });
    ahead.start += ahead.stride * kUnitSteps * gemm.unit_count;
  }

 private:
  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_rows(const BlockGemm& gemm, Lookahead ahead) {
    Tile<Ints, Rows> tile;
    const std::byte* unit = gemm.units;
    const std::byte* steps = gemm.steps;
    const std::byte* end = steps + gemm.unit_count * kUnitSteps * kBlockBytes;
#pragma GCC unroll 1
    do {
#pragma GCC unroll 8
      for (std::size_t step = 0; step < kUnitSteps; ++step, steps += kBlockBytes) {
        fetch(ahead);
        if (kBlockBytes > kLineBytes) __builtin_prefetch(ahead.start - kLineBytes, 0, 2);
        const auto low = Simd::load_pairs(steps);
        const auto high = Simd::load_pairs(steps + kBlockBytes / 2);
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          const auto pair = Simd::splat_pair(unit + row * kUnitBytes + step * kStepBytes);
          tile.sums[row][0] = Simd::add_pair_products(tile.sums[row][0], low, pair);
          tile.sums[row][1] = Simd::add_pair_products(tile.sums[row][1], high, pair);
        }
      }
      unit += Rows * kUnitBytes;
    } while (steps != end);

    const float* row_scales = gemm.row_scales;
    float* sums = gemm.sums;
    const std::size_t stride = gemm.sum_stride;
    if (gemm.column_scales != nullptr) {
      const Floats scales[] = {Simd::load(gemm.column_scales), Simd::load(gemm.column_scales + kLanes)};
      tile.for_each([&](Ints& sum, int row, int column) {
        settle(sum = bits_of<Simd>(to_floats<Simd>(sum) * row_scales[row] * scales[column / kLanes]));
      });
    } else {
      tile.for_each([&](Ints& sum, int row, int column) {
        const Floats before = Simd::load(sums + row * stride + column);
        settle(sum = bits_of<Simd>(Simd::multiply_add(to_floats<Simd>(sum), Simd::splat(row_scales[row]), before)));
      });
    }
    tile.for_each(
        [&](Ints sum, int row, int column) { Simd::store(sums + row * stride + column, with_bits<Simd>(sum)); });
  }
};

}  // namespace tailrace::cpu
