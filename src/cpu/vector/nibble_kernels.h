#pragma once

#include <algorithm>

#include "cpu/vector/dense_kernels.h"
#include "cpu/vector/math.h"

namespace tailrace::cpu {

/// GEMMs of rows rounded to 8 bits and 4-bit weights.
template <typename Simd>
class NibbleKernels {
 public:
  static std::uint32_t round_to_nibbles(const WeightBlock& block, const float* centre, int first, int group_size,
                                        std::uint8_t* levels) {
    alignas(kLineBytes) float weights[kLargestGroup];
    DenseGemm<Simd>::read_weights(block, first, group_size, weights);
    Floats above = {};
    Floats below = {};
    // Zero times a number is zero; times anything else it is NaN.
    Floats zeros = {};
    for (int i = 0; i < group_size; i += kLanes) {
      Simd::store(weights + i, Simd::load(weights + i) - Simd::load(centre + first + i));
      above = Simd::max(above, Simd::load(weights + i));
      below = Simd::max(below, -Simd::load(weights + i));
      zeros += Simd::load(weights + i) * 0;
    }
    const float depth = largest_lane<Simd>(below);
    const float scale = std::max(largest_lane<Simd>(above) + depth, kLeastPeak) / 15 + fast_sum<Simd>(zeros);
    const Floats inverse = Simd::splat(1 / scale);
    const Ints zero_point = Simd::round(inverse * depth) & 15;
    for (int i = 0; i < group_size; i += kLanes) {
      const Floats level = Simd::multiply_add(Simd::load(weights + i), inverse, to_floats<Simd>(zero_point));
      Simd::store_bytes(levels + i, Simd::round(Simd::min(Simd::splat(15), Simd::max(Floats{}, level))) & 15);
    }
    return (__builtin_bit_cast(std::uint32_t, scale) & ~kZeroPointBits) | zero_point[0];
  }

  static float spike_threshold(const float* row, int inputs) {
    // Times the row's mean magnitude. Lower is more exact, and slower.
    constexpr float kSpikeRatio = 12;
    Floats sums[2] = {};
    for (int i = 0; i < inputs; i += kBlockOutputs) {
      sums[0] += magnitude_of<Simd>(Simd::load(row + i));
      sums[1] += magnitude_of<Simd>(Simd::load(row + i + kLanes));
    }
    return fast_sum<Simd>(sums[0] + sums[1]) * (kSpikeRatio / static_cast<float>(inputs));
  }

  static void round_to_bytes(const float* chunk, int inputs, int group_size, float threshold,
                             const RoundedRow& rounded) {
    rounded.spikes->count = 0;
    const std::size_t unit_stride = kUnitBytes * rounded.tile_rows;
    RowFactors* factors = rounded.factors;
    alignas(kLineBytes) float without_spikes[kLargestGroup];
    for (int first = 0; first < inputs; first += group_size, factors += rounded.tile_rows) {
      const float* group = chunk + first;
      float peak = peak_of(group, group_size);
      if (peak > threshold) {
        take_spikes(chunk, first, group_size, threshold, *rounded.spikes, without_spikes);
        group = without_spikes;
        peak = peak_of(group, group_size);
      }
      const float scale = peak * (1.0F / 127);
      const Floats inverse = Simd::splat(1 / scale);
      Floats sums = {};
      make_then_put<kLanes>(
          group_size, [&](int i) { return Simd::round(Simd::load(group + i) * inverse); },
          [&](std::size_t i, Ints values) {
            const std::size_t input = first + i;
            Simd::store_bytes(rounded.units + input / kUnitBytes * unit_stride + input % kUnitBytes, values);
            sums += to_floats<Simd>(values);
          });
      // Integers cannot hold a NaN or an infinity, so the threshold passes it on.
      *factors = {scale + threshold * 0, -fast_sum<Simd>(sums)};
    }
  }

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
  /// Keeps a scale and its inverse normal numbers.
  static constexpr float kLeastPeak = 1e-20F;

  static Ints load_ints(const std::byte* source) { return bits_of<Simd>(Simd::load(source)); }
  static Floats scales_in(Ints words) { return with_bits<Simd>(words & ~kZeroPointBits); }
  static Floats zero_points_in(Ints words) { return to_floats<Simd>(words & kZeroPointBits); }

  static float peak_of(const float* group, int group_size) {
    Floats peaks = Simd::splat(kLeastPeak);
    for (int i = 0; i < group_size; i += kLanes) peaks = Simd::max(peaks, magnitude_of<Simd>(Simd::load(group + i)));
    return largest_lane<Simd>(peaks);
  }

  static void take_spikes(const float* chunk, int first, int group_size, float threshold, Spikes& spikes, float* rest) {
    for (int i = 0; i < group_size; i += kLanes) {
      const Floats values = Simd::load(chunk + first + i);
      Simd::store(rest + i, values);
      if (!Simd::any_greater(magnitude_of<Simd>(values), Simd::splat(threshold))) continue;
#pragma GCC unroll 1
      for (int input = i; input < i + kLanes; ++input) {
        if (__builtin_fabsf(rest[input]) <= threshold || spikes.count == Spikes::kMost) continue;
        spikes.inputs[spikes.count] = static_cast<std::uint16_t>(first + input);
        spikes.values[spikes.count++] = rest[input];
        rest[input] = 0;
      }
    }
  }

  template <int Rows>
  static void multiply_unit(Tile<Ints, Rows>& tile, const std::byte* unit, const std::byte* weights) {
#pragma GCC unroll 8
    for (std::size_t step = 0; step < kUnitSteps; ++step) {
      const Ints bytes = load_ints(weights + step * kVectorBytes);
      const Ints low = bytes & 0x0f0f0f0f;
      const Ints high = Simd::high_nibbles(bytes);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Ints quad = Simd::splat_quad(unit + row * kUnitBytes + step * kStepBytes);
        tile.sums[row][1] = Simd::add_quad_products(tile.sums[row][1], high, quad);
        tile.sums[row][0] = Simd::add_quad_products(tile.sums[row][0], low, quad);
      }
    }
  }

  /// Adds a group's integer sums to the totals.
  template <int Rows>
  static void add_scaled(Tile<Ints, Rows>& tile, const std::byte* words, const RowFactors* factors,
                         Tile<Floats, Rows>& totals) {
    // The high half comes first, while the low sums are still whole.
#pragma GCC unroll 2
    for (int half = 1; half >= 0; --half) {
      const bool is_mixed = Simd::kHighIncludesLow && half == 1;
      const Ints bits = load_ints(words + half * kVectorBytes);
      const Floats scales = is_mixed ? scales_in(bits) / 16 : scales_in(bits);
      const Floats zero_points = is_mixed ? zero_points_in(bits) * 16 : zero_points_in(bits);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Floats sums = to_floats<Simd>(is_mixed ? tile.sums[row][1] - tile.sums[row][0] : tile.sums[row][half]);
        const Floats term =
            Simd::multiply_add(zero_points, Simd::splat(factors[row].negated_sum), sums) * factors[row].scale;
        settle(totals.sums[row][half] = Simd::multiply_add(term, scales, totals.sums[row][half]));
      }
      forget_memory();
    }
  }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_rows(const NibbleTile& given) {
    const std::size_t group_units = given.group_size / kUnitBytes;
    const std::byte* unit = given.units;
    const std::byte* weights = given.weights;
    const RowFactors* factors = given.factors;
    float* sums = given.sums;
    const std::byte* upcoming = given.upcoming;
    const std::size_t unit_fetch = given.unit_fetch;
    Tile<Floats, Rows> totals;
    if (!given.is_first)
      totals.for_each(
          [&](Floats& total, int row, int column) { total = Simd::load(sums + row * kBlockOutputs + column); });
    for (int groups = given.inputs / given.group_size; groups > 0; --groups, factors += Rows) {
      Tile<Ints, Rows> tile;
      const std::byte* nibbles_end = weights + group_units * kUnitSteps * kVectorBytes;
#pragma GCC unroll 1
      do {
        const std::byte* fetched = upcoming;
        upcoming += unit_fetch;
#pragma GCC unroll 1
        do {
          __builtin_prefetch(fetched, 0, 2);
          fetched += kLineBytes;
        } while (fetched < upcoming);
        if constexpr (Simd::kNarrowSums) {
          Tile<Ints, Rows> narrow;
          multiply_unit(narrow, unit, weights);
          narrow.for_each([&](Ints sum, int row, int column) { tile.sums[row][column / kLanes] += Simd::widen(sum); });
        } else {
          multiply_unit(tile, unit, weights);
        }
        unit += Rows * kUnitBytes;
        weights += kUnitSteps * kVectorBytes;
      } while (weights != nibbles_end);

      add_scaled(tile, weights, factors, totals);
      weights += 2 * kVectorBytes;
    }
    totals.for_each(
        [&](Floats total, int row, int column) { Simd::store(sums + row * kBlockOutputs + column, total); });
  }

  static void add_spikes(const NibbleTile& tile, const Spikes& spikes, float* sums) {
    const NibbleLayout layout{kLanes, tile.group_size};
    const int group_shift = __builtin_ctz(tile.group_size);
    Floats totals[] = {Simd::load(sums), Simd::load(sums + kLanes)};
    for (int spike = 0; spike < spikes.count; ++spike) {
      const std::byte* group = tile.weights + (spikes.inputs[spike] >> group_shift) * layout.group_bytes();
      const std::size_t input = spikes.inputs[spike] & (tile.group_size - 1);
      // Loading from the input's own byte on puts it first in each lane. The group's words follow its last step.
      const Ints bytes = load_ints(group + input / kStepBytes * kVectorBytes + input % kStepBytes);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Ints words = load_ints(group + layout.nibble_bytes() + half * kVectorBytes);
        const Floats levels = to_floats<Simd>(((bytes >> (4 * half)) & 15) - (words & kZeroPointBits));
        totals[half] = Simd::multiply_add(levels, scales_in(words) * spikes.values[spike], totals[half]);
      }
    }
    Simd::store(sums, totals[0]);
    Simd::store(sums + kLanes, totals[1]);
  }
};

}  // namespace tailrace::cpu
