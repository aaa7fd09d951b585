#pragma once

#include "base/weight_formats.h"
#include "cpu/vector/math.h"

namespace tailrace::cpu {

/// GEMMs of rows rounded to 8 bits and FP4 weights. A table turns each code into a whole number above a zero point.
template <typename Simd>
class Fp4Kernels {
 public:
  static void multiply(const NibbleTile& tile) {
    with_constant<Simd::kNibbleRows>(tile.rows, [&](auto rows) { multiply_rows<rows()>(tile); });
    for (int row = 0; row < tile.rows; ++row) {
      if (tile.spikes[row].count > 0) add_spikes(tile, tile.spikes[row], tile.sums + row * kBlockOutputs);
    }
  }

 private:
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr std::ptrdiff_t kBlockOutputs = std::ptrdiff_t{2} * kLanes;
  static constexpr std::size_t kVectorBytes = sizeof(Ints);
  /// Half a unit, which is a group of NVFP4. Narrow sums hold no more.
  static constexpr std::size_t kRunSteps = kUnitSteps / 2;
  static constexpr int kZeroPoint = doubled_fp4(7);

  struct Levels {
    std::uint8_t of_code[16] = {};

    constexpr Levels() {
      for (unsigned code = 0; code < 16; ++code) of_code[code] = kZeroPoint + doubled_fp4(code);
    }
  };
  static constexpr Levels kLevels{};

  static Ints load_ints(const std::byte* source) { return bits_of<Simd>(Simd::load(source)); }
  /// Of the low nibbles for `half` 0, and of the high ones for 1.
  static Ints levels_in(Ints bytes, int half) {
    return Simd::look_up(kLevels.of_code, (bytes >> (4 * half)) & 0x0f0f0f0f);
  }
  /// What one level is worth.
  static Floats steps_in(Ints pairs, int half, float global_scale) {
    return with_bits<Simd>(half == 0 ? pairs << 16 : pairs & ~0xffff) * (global_scale / 2);
  }

  template <int Rows>
  static void add_products(Tile<Ints, Rows>& tile, const std::byte* quads, const std::byte* weights) {
#pragma GCC unroll 4
    for (std::size_t step = 0; step < kRunSteps; ++step) {
      const Ints bytes = load_ints(weights + step * kVectorBytes);
      const Ints low = levels_in(bytes, 0);
      const Ints high = levels_in(bytes, 1);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Ints quad = Simd::splat_quad(quads + row * kUnitBytes + step * kStepBytes);
        tile.sums[row][0] = Simd::add_quad_products(tile.sums[row][0], low, quad);
        tile.sums[row][1] = Simd::add_quad_products(tile.sums[row][1], high, quad);
      }
    }
  }

  template <int Rows>
  static void multiply_run(Tile<Ints, Rows>& tile, const std::byte* quads, const std::byte* weights) {
    if constexpr (Simd::kNarrowSums) {
      Tile<Ints, Rows> narrow;
      add_products(narrow, quads, weights);
      narrow.for_each([&](Ints sum, int row, int column) { tile.sums[row][column / kLanes] += Simd::widen(sum); });
    } else {
      add_products(tile, quads, weights);
    }
  }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_rows(const NibbleTile& given) {
    const bool splits_units = given.group_size < static_cast<int>(kUnitBytes);
    const float global_scale = given.global_scale;
    const std::byte* unit = given.units;
    const std::byte* weights = given.weights;
    const RowFactors* factors = given.factors;
    const std::byte* upcoming = given.upcoming;
    Tile<Floats, Rows> totals;
    const auto place_of = [&](int row, int column) { return given.sums + row * kBlockOutputs + column; };
    if (!given.is_first) {
      totals.for_each([&](Floats& total, int row, int column) { total = Simd::load(place_of(row, column)); });
    }
    const auto end_group = [&](Tile<Ints, Rows>& tile) {
      const Ints pairs = load_ints(weights);
      tile.for_each([&](Ints& sum, int row, int column) {
        const int half = column / kLanes;
        const Floats centred = Simd::multiply_add(Simd::splat(float{kZeroPoint}), Simd::splat(factors[row].negated_sum),
                                                  to_floats<Simd>(sum));
        Floats& total = totals.sums[row][half];
        settle(total = Simd::multiply_add(centred * factors[row].scale, steps_in(pairs, half, global_scale), total));
        sum = Ints{};
      });
      weights += kVectorBytes;
      factors += Rows;
    };
#pragma GCC unroll 1
    for (std::size_t units = given.inputs / kUnitBytes; units > 0; --units, unit += Rows * kUnitBytes) {
      const std::byte* fetched = upcoming;
      for (upcoming += given.unit_fetch; fetched < upcoming; fetched += kLineBytes) __builtin_prefetch(fetched, 0, 2);
      Tile<Ints, Rows> tile;
#pragma GCC unroll 2
      for (std::size_t run = 0; run < 2; ++run) {
        multiply_run(tile, unit + run * kRunSteps * kStepBytes, weights);
        weights += kRunSteps * kVectorBytes;
        if (run == 1 || splits_units) end_group(tile);
      }
    }
    totals.for_each([&](Floats total, int row, int column) { Simd::store(place_of(row, column), total); });
  }

  static void add_spikes(const NibbleTile& tile, const Spikes& spikes, float* sums) {
    const NibbleLayout layout{kLanes, tile.group_size, true};
    for (int spike = 0; spike < spikes.count; ++spike) {
      const std::byte* group = tile.weights + layout.bytes(spikes.inputs[spike]);
      const std::size_t input = spikes.inputs[spike] & (tile.group_size - 1);
      // Loading from the input's own byte on puts it first in each lane.
      const Ints bytes = load_ints(group + input / kStepBytes * kVectorBytes + input % kStepBytes);
      const Ints pairs = load_ints(group + layout.nibble_bytes());
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        float* own = sums + std::ptrdiff_t{half} * kLanes;
        const Floats levels = to_floats<Simd>((levels_in(bytes, half) & 0xff) - kZeroPoint);
        const Floats factor = steps_in(pairs, half, tile.global_scale) * spikes.values[spike];
        Simd::store(own, Simd::multiply_add(levels, factor, Simd::load(own)));
      }
    }
  }
};

}  // namespace tailrace::cpu
