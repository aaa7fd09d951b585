#pragma once

#include <limits>

#include "cpu/vector/math.h"
#include "device/sampling.h"

namespace tailrace::cpu {

template <typename Simd>
void normalize(const float* input, const RowNorm& norm, int width, float* output) {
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
  for (int i = 0; i < width; i += Simd::kLanes) {
    const int count = width - i;
    Floats values = centred(i) * scale * load_first<Simd>(norm.weights + i, count);
    if (norm.biases != nullptr) values += load_first<Simd>(norm.biases + i, count);
    store_first<Simd>(output + i, count, values);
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
    if (const float span_largest = Simd::largest_lane(lanes); span_largest > largest) {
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
