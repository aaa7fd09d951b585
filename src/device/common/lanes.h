#pragma once

#include <cstring>

#include "base/arithmetic.h"

// Inlined always, so that no copy compiled for one instruction set is called from another's code.
#define TAILRACE_LANES TAILRACE_HOST_DEVICE inline __attribute__((always_inline))

/// Arithmetic on a `Value`, which is a float or one of the compiler's vectors of floats.
namespace tailrace::lanes {

template <typename Value>
TAILRACE_LANES Value load(const float* from) {
  if constexpr (sizeof(Value) == sizeof(float)) {
    return *from;
  } else {
    Value value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
}

template <typename Value>
TAILRACE_LANES void store(float* to, Value value) {
  if constexpr (sizeof(Value) == sizeof(float)) {
    *to = value;
  } else {
    std::memcpy(to, &value, sizeof value);
  }
}

template <typename Value>
TAILRACE_LANES Value all(float value) {
  return value - Value{};
}

template <typename Value>
TAILRACE_LANES Value lesser(Value left, Value right) {
  return left < right ? left : right;
}

template <typename Value>
TAILRACE_LANES Value greater(Value left, Value right) {
  return left > right ? left : right;
}

/// The whole number from 0 to 15 that is nearest to `value`.
template <typename Value>
TAILRACE_LANES Value nearest_level(Value value) {
  // Floats from 2^23 up have no fraction, so the sum does the rounding.
  constexpr float kWhole = 8388608;
  return (lesser(greater(value, Value{}), all<Value>(15)) + kWhole) - kWhole;
}

}  // namespace tailrace::lanes
