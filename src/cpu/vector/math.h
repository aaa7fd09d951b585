#pragma once

#include <type_traits>

#include "cpu/vector/kernels.h"

// What the kernels share. `Simd` is an instruction set's primitives.
//
// Where speculative store bypass is disabled, as in many virtual machines, a load waits for every vector store before
// it, and so for all that those depend on. Kernels therefore make several results before they store any.
namespace tailrace::cpu {

/// Calls `body` with `count`, from 1 to Most, as a constant.
template <int Most, typename Body>
void with_constant(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>());
}

/// Has a vector made here. GCC would otherwise put that off until it is stored, and spill all that it is made of.
template <typename Vector>
void settle(Vector& value) {
#ifdef __aarch64__
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+v"(value));
#endif
}

/// Calls `put(i, make(i))` for each multiple i of `Step` below `end`, several makes before their puts.
template <int Step, typename Make, typename Put>
[[gnu::always_inline]] inline void make_then_put(int end, const Make& make, const Put& put) {
  constexpr int kBatch = 4;
  int first = 0;
  for (; first + kBatch * Step <= end; first += kBatch * Step) {
    decltype(make(0)) made[kBatch];
#pragma GCC unroll 4
    for (int i = 0; i < kBatch; ++i) settle(made[i] = make(first + i * Step));
#pragma GCC unroll 4
    for (int i = 0; i < kBatch; ++i) put(first + i * Step, made[i]);
  }
#pragma GCC unroll 1
  for (; first < end; first += Step) put(first, make(first));
}

/// Lanes from `count` on get `filler`.
template <typename Simd>
typename Simd::Floats load_first(const float* source, int count, float filler = 0) {
  if (count >= Simd::kLanes) return Simd::load(source);
  typename Simd::Floats values = Simd::splat(filler);
  for (int lane = 0; lane < count; ++lane) values[lane] = source[lane];
  return values;
}

template <typename Simd>
void store_first(float* destination, int count, typename Simd::Floats values) {
  if (count >= Simd::kLanes) return Simd::store(destination, values);
  for (int lane = 0; lane < count; ++lane) destination[lane] = values[lane];
}

/// First to last.
template <typename Simd>
float sum_of_lanes(typename Simd::Floats values) {
  float sum = values[0];
  for (int lane = 1; lane < Simd::kLanes; ++lane) sum += values[lane];
  return sum;
}

/// In no set order, but always the same.
template <typename Simd>
float fast_sum(typename Simd::Floats values) {
  return Simd::fold(values, [](typename Simd::Floats left, typename Simd::Floats right) { return left + right; });
}

template <typename Simd>
float largest_lane(typename Simd::Floats values) {
  return Simd::fold(values, [](auto left, auto right) { return Simd::max(left, right); });
}

template <typename Simd>
typename Simd::Ints bits_of(typename Simd::Floats values) {
  return reinterpret_cast<typename Simd::Ints>(values);
}

template <typename Simd>
typename Simd::Floats with_bits(typename Simd::Ints bits) {
  return reinterpret_cast<typename Simd::Floats>(bits);
}

template <typename Simd>
typename Simd::Floats to_floats(typename Simd::Ints values) {
  return __builtin_convertvector(values, typename Simd::Floats);
}

template <typename Simd>
typename Simd::Floats magnitude_of(typename Simd::Floats values) {
  return with_bits<Simd>(bits_of<Simd>(values) & 0x7fffffff);
}

/// Floats near this one are the whole numbers, in the order of their bits. So for n from -126 to 127, adding it to x
/// leaves a float from which `power_of_two` makes 2^n, n being x rounded.
inline constexpr float kExponentBias = 0x1.8p23F + 127;

template <typename Simd>
typename Simd::Floats power_of_two(typename Simd::Floats biased) {
  return with_bits<Simd>(bits_of<Simd>(biased) << 23);
}

template <typename Simd, std::size_t Count>
typename Simd::Floats polynomial(typename Simd::Floats x, const float (&highest_first)[Count]) {
  auto sum = Simd::splat(highest_first[0]);
#pragma GCC unroll 8
  for (std::size_t i = 1; i < Count; ++i) sum = Simd::multiply_add(sum, x, Simd::splat(highest_first[i]));
  return sum;
}

/// Within a few units in the last place. It is exactly 1 at 0, passes NaN on, and stays finite. Below -64 it is 0,
/// which keeps slow subnormals out of what follows.
template <typename Simd>
typename Simd::Floats exponential(typename Simd::Floats x) {
  const auto lowest = Simd::splat(-64);
  const auto clamped = Simd::min(Simd::splat(88), Simd::max(lowest, x));
  const auto biased = Simd::multiply_add(clamped, Simd::splat(1.44269504F), Simd::splat(kExponentBias));
  const auto twos = biased - kExponentBias;
  // ln 2 in two parts, as one float is too coarse.
  auto rest = Simd::multiply_add(twos, Simd::splat(-0.693147182F), clamped);
  rest = Simd::multiply_add(twos, Simd::splat(1.90465421e-9F), rest);
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  return x < lowest ? typename Simd::Floats{} : polynomial<Simd>(rest, kTaylor) * power_of_two<Simd>(biased);
}

/// Rows x two vectors of sums, held in registers.
template <typename Sum, int Rows>
struct Tile {
  Sum sums[Rows][2] = {};

  /// Calls `visit(sum, row, column)` for each vector.
  template <typename Visit>
  void for_each(const Visit& visit) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      visit(sums[row][0], row, 0);
      visit(sums[row][1], row, static_cast<int>(sizeof(Sum) / sizeof(float)));
    }
  }
};

/// Has what follows read memory again. GCC would otherwise keep earlier loads, and spill them for want of registers.
inline void forget_memory() { asm volatile("" ::: "memory"); }

/// Takes one step of `ahead`. It fetches into the second cache, since the first is in use.
inline void fetch(Lookahead& ahead) {
  __builtin_prefetch(ahead.start, 0, 2);
  ahead.start += ahead.stride;
}

}  // namespace tailrace::cpu
