#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cpu/vector/short_kernels.h"

namespace tailrace::cpu {

/// Softmax proceeds a page at a time, and a key that a query cannot see gets a weight of exactly zero. So a query's
/// bits do not depend on which others share its tile.
template <typename Simd>
class AttentionKernel {
 public:
  static void attend_page(const PageVisit& stored) {
    PageVisit visit = stored;
    if (visit.bits < 16) {
      widen(visit);
      visit.page = visit.widened;
    }
    // Memory is then busy all the time, however many tiles there are.
    Lookahead ahead{visit.next_page + PageLayout::kKeys,
                    ceil_div(kBlockBytes * visit.bits / 16, ceil_div(visit.count, kTileRows))};
    for (std::size_t byte = 0; byte < PageLayout::kKeys; byte += kLineBytes) {
      __builtin_prefetch(visit.next_page + byte, 0, 2);
    }
    for (int first = 0; first < visit.count; first += kTileRows) {
      attend_tile(visit, first, std::min(kTileRows, visit.count - first), ahead);
    }
  }

 private:
  using Shorts = ShortKernels<Simd>;
  using Floats = typename Simd::Floats;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kTileRows = Simd::kTileRows;
  static constexpr int kBlockOutputs = Shorts::kBlockOutputs;
  static constexpr std::size_t kBlockBytes = Shorts::kBlockBytes;
  static constexpr int kVectors = kPageTokens / kLanes;
  /// How far scores may pass their reference before it is raised, which makes that rare.
  static constexpr float kHeadroom = 8;

  static void widen(const PageVisit& visit) {
    __builtin_memcpy(visit.widened, visit.page, PageLayout::kKeys);
    const auto* __restrict bytes = reinterpret_cast<const std::int8_t*>(visit.page + PageLayout::kKeys);
    auto* __restrict shorts = reinterpret_cast<std::int16_t*>(visit.widened + PageLayout::kKeys);
    const std::size_t count = visit.layout.width * kPageTokens;
    if (visit.bits == 8) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are numbers.
      for (std::size_t i = 0; i < 2 * count; ++i) shorts[i] = bytes[i];
    } else {
      widen_nibbles<2 * kBlockOutputs>(bytes, shorts, count);
      widen_nibbles<kBlockOutputs>(bytes + count / 2, shorts + count, count);
    }
  }

  /// A byte's halves belong `Distance` integers apart.
  template <std::size_t Distance>
  static void widen_nibbles(const std::int8_t* __restrict bytes, std::int16_t* __restrict shorts, std::size_t count) {
    for (const std::int16_t* end = shorts + count; shorts != end; bytes += Distance, shorts += 2 * Distance) {
#pragma GCC unroll 1
      for (std::size_t i = 0; i < Distance; ++i) {
        shorts[i] = static_cast<std::int16_t>(((bytes[i] & 15) ^ 8) - 8);
        shorts[Distance + i] = static_cast<std::int16_t>(bytes[i] >> 4);
      }
    }
  }

  static void attend_tile(const PageVisit& visit, int first, int rows, Lookahead& ahead) {
    SoftmaxState* states = visit.states + first;
    const auto visible_to = [&](int row) {
      return std::clamp(states[row].visible - visit.first_token, 0, kPageTokens);
    };
    const auto hidden_from = [&](int row) {
      return std::clamp(states[row].hidden - visit.first_token, 0, kPageTokens);
    };
    // Entries beyond these may never have been written.
    const int tokens = visible_to(rows - 1);
    if (tokens <= hidden_from(0)) return;
    const std::size_t width = visit.layout.width;
    const auto floats_at = [&](std::size_t offset) { return reinterpret_cast<const float*>(visit.page + offset); };

    alignas(kLineBytes) float scores[kTileRows][kPageTokens];
    float scales[kTileRows];
    for (int row = 0; row < rows; ++row) scales[row] = states[row].scale;
    for (int token = 0; token < tokens; token += kBlockOutputs) {
      Shorts::multiply_block({.rows = rows,
                              .unit_count = static_cast<int>(width / kUnitShorts),
                              .units = visit.queries + first * width * sizeof(std::int16_t),
                              .steps = visit.page + PageLayout::kKeys + token * width * sizeof(std::int16_t),
                              .row_scales = scales,
                              .column_scales = floats_at(PageLayout::kKeyScales) + token,
                              .sums = &scores[0][token],
                              .sum_stride = kPageTokens},
                             ahead);
    }

    float* sums = visit.sums + first * width;
    const bool is_whole = visible_to(0) == kPageTokens && hidden_from(rows - 1) == 0;
    for (int row = 0; row < rows && !is_whole; ++row) {
      for (int token = 0; token < hidden_from(row); ++token) scores[row][token] = -INFINITY;
      for (int token = visible_to(row); token < kPageTokens; ++token) scores[row][token] = -INFINITY;
    }
    for (int row = 0; row < rows; ++row) raise_reference(scores[row], states[row], sums + row * width, width);
    alignas(kLineBytes) std::byte weights[sizeof(std::int16_t) * kTileRows * kPageTokens];
    (is_whole ? weigh<true> : weigh<false>)(rows, scores, floats_at(PageLayout::kValueScales), states, scales, weights);

    for (std::size_t dimension = 0; dimension < width; dimension += kBlockOutputs) {
      Shorts::multiply_block(
          {.rows = rows,
           .unit_count = ceil_div(tokens, kUnitShorts),
           .units = weights,
           .steps = visit.page + visit.layout.values() + dimension * kPageTokens * sizeof(std::int16_t),
           .row_scales = scales,
           .sums = sums + dimension,
           .sum_stride = width},
          ahead);
    }
  }

  /// For x up to kHeadroom, within 4e-6. It passes NaN on, and goes no lower than 2^-40, which keeps slow subnormals
  /// away.
  static Floats two_to_the(Floats x) {
    x = Simd::max(Simd::splat(-40), x);
    const Floats biased = x + kExponentBias;
    constexpr float kMinimax[] = {0.00958285F, 0.05590642F, 0.24024099F, 0.69312419F, 1};
    return polynomial<Simd>(x - (biased - kExponentBias), kMinimax) * power_of_two<Simd>(biased);
  }

  /// If need be, makes the largest score the reference, and shrinks what the earlier pages gave.
  static void raise_reference(const float* scores, SoftmaxState& state, float* sums, std::size_t width) {
    const Floats before = Simd::splat(state.reference);
    Floats largest = before;
    for (std::size_t i = 0; i < kVectors; ++i) largest = Simd::max(Simd::load(scores + i * kLanes), largest);
    if (!Simd::any_greater(largest, before + kHeadroom)) return;
    state.reference = largest_lane<Simd>(largest);
    const Floats decay = two_to_the(before - state.reference);
    Simd::store(state.masses, Simd::load(state.masses) * decay);
    for (std::size_t i = 0; i < width; i += kLanes) Simd::store(sums + i, Simd::load(sums + i) * decay);
  }

  /// Turns scores into a tile of weights for the values' integers. Each row's add up to Shorts::kLargest, so that their
  /// product with the values fits in 32 bits.
  template <bool IsWhole>
  [[gnu::flatten]] static void weigh(int rows, const float (*scores)[kPageTokens], const float* value_scales,
                                     SoftmaxState* states, float* scales, std::byte* units) {
    constexpr int kBatch = 16 / kVectors;
    constexpr float kLeastScale = 1e-36F;
    for (int first = 0; first < rows; first += kBatch) {
      // A short batch repeats its last row.
      const auto row_at = [&](int i) { return std::min(first + i, rows - 1); };
      Floats weights[kBatch][kVectors];
      Floats masses[kBatch];
      float row_scales[kBatch];
#pragma GCC unroll 4
      for (int i = 0; i < kBatch; ++i) {
        const SoftmaxState& state = states[row_at(i)];
        masses[i] = Simd::load(state.masses);
        Floats total = {};
#pragma GCC unroll 16
        for (std::size_t part = 0; part < kVectors; ++part) {
          const Floats score = Simd::load(scores[row_at(i)] + part * kLanes);
          const auto if_seen = [&](Floats value) { return IsWhole ? value : score == -INFINITY ? Floats{} : value; };
          const Floats mass = two_to_the(score - state.reference);
          masses[i] += if_seen(mass);
          weights[i][part] = if_seen(mass * Simd::load(value_scales + part * kLanes));
          // A quantised cache's scales have signs.
          total += magnitude_of<Simd>(weights[i][part]);
        }
        row_scales[i] = fast_sum<Simd>(total) * (1 / Shorts::kLargest) + kLeastScale;
      }
      float inverses[kBatch];
#pragma GCC unroll 4
      for (int i = 0; i < kBatch; ++i) inverses[i] = 1 / row_scales[i];
#pragma GCC unroll 4
      for (int i = 0; i < kBatch; ++i) {
        Simd::store(states[row_at(i)].masses, masses[i]);
        scales[row_at(i)] = row_scales[i];
#pragma GCC unroll 16
        for (std::size_t part = 0; part < kVectors; ++part) {
          Shorts::store_in_units(Simd::round(weights[i][part] * inverses[i]), part * kLanes,
                                 units + row_at(i) * kUnitBytes, rows * kUnitBytes);
        }
      }
    }
  }
};

}  // namespace tailrace::cpu
