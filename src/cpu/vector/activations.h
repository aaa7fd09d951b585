#pragma once

#include "cpu/vector/math.h"

namespace tailrace::cpu {

/// x * sigmoid(gate).
template <typename Simd>
typename Simd::Floats times_sigmoid(typename Simd::Floats x, typename Simd::Floats gate) {
  return x / (Simd::splat(1) + exponential<Simd>(-gate));
}

/// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
template <typename Simd>
typename Simd::Floats gelu(typename Simd::Floats x) {
  const auto magnitude = Simd::max(-x, x);
  const auto t = Simd::splat(1) / Simd::multiply_add(magnitude, Simd::splat(0.2316419F), Simd::splat(1));
  constexpr float kCoefficients[] = {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F};
  auto series = Simd::splat(1.330274429F);
  for (const float coefficient : kCoefficients) series = Simd::multiply_add(series, t, Simd::splat(coefficient));
  const auto density = Simd::splat(0.398942280F) * exponential<Simd>(Simd::splat(-0.5F) * x * x);
  return Simd::max(Simd::splat(0), x) - magnitude * t * series * density;
}

template <typename Simd>
typename Simd::Floats activate(Activation activation, typename Simd::Floats x) {
  switch (activation) {
    case Activation::gelu:
      return gelu<Simd>(x);
    case Activation::gelu_tanh:
      // (1 + tanh(y)) / 2 is sigmoid(2 y).
      return times_sigmoid<Simd>(x,
                                 x * Simd::multiply_add(x * x, Simd::splat(0.0713548163F), Simd::splat(1.59576912F)));
    case Activation::quick_gelu:
      return times_sigmoid<Simd>(x, x * Simd::splat(1.702F));
    case Activation::none:
      break;
  }
  return x;
}

/// `Simd::min` and `Simd::max` pass on a NaN in their second place.
template <typename Simd>
typename Simd::Floats join_gates(Gating gating, typename Simd::Floats gate, typename Simd::Floats up) {
  if (gating == Gating::silu) return times_sigmoid<Simd>(gate, gate) * up;
  if (gating == Gating::gelu_tanh) return activate<Simd>(Activation::gelu_tanh, gate) * up;
  const auto limit = Simd::splat(7);
  return activate<Simd>(Activation::quick_gelu, Simd::min(limit, gate)) *
         (Simd::min(limit, Simd::max(-limit, up)) + Simd::splat(1));
}

}  // namespace tailrace::cpu
