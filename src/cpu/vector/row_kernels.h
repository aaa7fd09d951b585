#pragma once

#include <algorithm>
#include <limits>

#include "cpu/vector/activations.h"
#include "cpu/vector/math.h"
#include "device/sampling.h"

namespace tailrace::cpu {

template <typename Simd>
[[gnu::flatten]] void normalize(const float* input, const RowNorm& norm, int width, float* output) {
  using Floats = typename Simd::Floats;
  // LayerNorm's mean is held in two parts, so that a large one does not swamp the differences from it.
  Floats mean = {};
  Floats mean_error = {};
  const auto centred = [&](int i) { return load_first<Simd>(input + i, width - i) - mean - mean_error; };
  const auto average = [&](const auto& add_to) {
    Floats sums = {};
    int i = 0;
    for (; i + Simd::kLanes <= width; i += Simd::kLanes) sums = add_to(sums, centred(i));
    Floats tail = {};
    for (int lane = 0; i + lane < width; ++lane) tail[lane] = centred(i)[lane];
    return sum_of_lanes<Simd>(add_to(sums, tail)) / static_cast<float>(width);
  };
  if (norm.biases != nullptr) {
    const auto add = [](Floats sums, Floats values) { return sums + values; };
    mean = Simd::splat(average(add));
    mean_error = Simd::splat(average(add));
  }
  const float mean_square =
      average([](Floats sums, Floats values) { return Simd::multiply_add(values, values, sums); });
  const auto scale = Simd::splat(1 / __builtin_sqrtf(mean_square + norm.epsilon));
  make_then_put<Simd::kLanes>(
      width,
      [&](int i) {
        const Floats values = centred(i) * scale * load_first<Simd>(norm.weights + i, width - i);
        return norm.biases == nullptr ? values : values + load_first<Simd>(norm.biases + i, width - i);
      },
      [&](int i, Floats values) { store_first<Simd>(output + i, width - i, values); });
}

/// Finishes `Count` vectors of outputs, two a row, from `first` on. Each has `lanes` outputs.
template <typename Simd, int Count>
void finish_vectors(const BlockResult& result, int first, int lanes) {
  using Floats = typename Simd::Floats;
  Floats values[Count];
  const auto update = [&](const auto& change) {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      const unsigned vector = first + i;
      const std::size_t column = vector % 2 * Simd::kLanes;
      values[i] = change(values[i], vector, column, vector / 2 * result.destination_stride + column);
    }
  };
  const auto total = [&](const BlockTerms& terms, std::size_t vector, std::size_t column, std::size_t place) {
    const Floats biased =
        load_first<Simd>(terms.sums + vector * Simd::kLanes, lanes) + load_first<Simd>(terms.biases + column, lanes);
    return terms.addends == nullptr ? biased : biased + load_first<Simd>(terms.addends + place, lanes);
  };
  update([&](const Floats& /*unset*/, auto... where) { return total(result.terms, where...); });
  if (result.up.sums != nullptr) {
    update(
        [&](Floats gate, auto... where) { return join_gates<Simd>(result.gating, gate, total(result.up, where...)); });
  } else if (result.activation != Activation::none) {
    update([&](Floats value, auto... /*where*/) { return activate<Simd>(result.activation, value); });
  }
  float* destination = result.destination;
  update([&](Floats value, std::size_t /*vector*/, std::size_t column, std::size_t place) {
    if (result.scales != nullptr) value *= load_first<Simd>(result.scales + column, lanes);
    return result.accumulate ? value + load_first<Simd>(destination + place, lanes) : value;
  });
  update([&](Floats value, std::size_t /*vector*/, std::size_t /*column*/, std::size_t place) {
    store_first<Simd>(destination + place, lanes, value);
    return value;
  });
}

template <typename Simd>
[[gnu::flatten]] void finish(const BlockResult& given) {
  const BlockResult result = given;
  constexpr int kBatchRows = 4;
  const int batched = result.outputs == 2 * Simd::kLanes ? result.rows / kBatchRows * kBatchRows : 0;
  for (int row = 0; row < batched; row += kBatchRows) {
    // Rows lie too far apart for the processor to foresee.
    for (int later = row + 3 * kBatchRows; later < std::min(row + 4 * kBatchRows, result.rows); ++later) {
      __builtin_prefetch(result.destination + later * result.destination_stride);
      __builtin_prefetch(result.destination + later * result.destination_stride + Simd::kLanes);
    }
    finish_vectors<Simd, 2 * kBatchRows>(result, 2 * row, Simd::kLanes);
  }
  for (int vector = 2 * batched; vector < 2 * result.rows; ++vector) {
    const int lanes = result.outputs - vector % 2 * Simd::kLanes;
    if (lanes > 0) finish_vectors<Simd, 1>(result, vector, lanes);
  }
}

template <typename Simd>
LogitSummary summarize_logits(const float* logits, int count) {
  using Floats = typename Simd::Floats;
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  // Spans keep the search for the best token short, and the sums' rounding small.
  constexpr int kSpan = 256;
  const auto for_each_vector = [&](int first, const auto& visit) {
    for (int token = first; token < first + kSpan && token < count; token += Simd::kLanes) {
      visit(load_first<Simd>(logits + token, count - token, kLowest));
    }
  };

  float largest = kLowest;
  int best = 0;
  // Zero times a number is zero; times anything else it is NaN.
  Floats zeros = {};
  for (int first = 0; first < count; first += kSpan) {
    Floats lanes = Simd::splat(kLowest);
    for_each_vector(first, [&](Floats values) {
      lanes = Simd::max(lanes, values);
      zeros += values * Floats{};
    });
    if (const float span_largest = largest_lane<Simd>(lanes); span_largest > largest) {
      largest = span_largest;
      best = first;
    }
  }
  if (sum_of_lanes<Simd>(zeros) != 0) return {kNonFiniteLogits, 0};
  while (logits[best] != largest) ++best;

  double mass = 0;
  for (int first = 0; first < count; first += kSpan) {
    Floats lanes = {};
    for_each_vector(first, [&](Floats values) { lanes += exponential<Simd>(values - Simd::splat(largest)); });
    mass += sum_of_lanes<Simd>(lanes);
  }
  return {best, static_cast<float>(mass)};
}

}  // namespace tailrace::cpu
