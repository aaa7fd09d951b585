#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/arithmetic.h"
#include "base/dtype.h"

// The 16-bit float types, in plain code. Narrowing rounds to the nearest value, and ties to the even one.
namespace tailrace {

TAILRACE_HOST_DEVICE inline float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16U);
}

inline std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return static_cast<std::uint16_t>((bits >> 16U) | 0x40U);
  return static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
}

TAILRACE_HOST_DEVICE inline float f16_to_float(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7fffU;
  std::uint32_t wide = (magnitude << 13U) + (112U << 23U);
  if (magnitude >= 0x7c00U) wide |= 0x7f800000U;
  if (magnitude < 0x400U) wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(wide | ((bits & 0x8000U) << 16U));
}

inline std::uint16_t float_to_f16(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16U) & 0x8000U;
  const float magnitude = std::fabs(value);
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  std::uint32_t narrow = 0;
  if (std::isnan(value)) {
    narrow = 0x7e00U;
  } else if (magnitude >= 65520.0F) {
    narrow = 0x7c00U;
  } else if (magnitude < 0x1p-14F) {
    // Floats just above a half are spaced as f16's subnormals are, so this sum does the rounding.
    narrow = std::bit_cast<std::uint32_t>(magnitude + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
  } else {
    narrow = (bits - (112U << 23U) + 0xfffU + ((bits >> 13U) & 1U)) >> 13U;
  }
  return static_cast<std::uint16_t>(sign | narrow);
}

/// Element `index` of an array of the float `type`, which need not be aligned.
TAILRACE_HOST_DEVICE inline float load_float(const void* array, DType type, std::size_t index) {
  const std::byte* element = static_cast<const std::byte*>(array) + index * size_of(type);
  if (type == DType::f32) {
    float value = 0;
    std::memcpy(&value, element, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, element, sizeof bits);
  return type == DType::f16 ? f16_to_float(bits) : bf16_to_float(bits);
}

/// The reverse of `load_float`.
inline void store_float(void* array, DType type, std::size_t index, float value) {
  std::byte* element = static_cast<std::byte*>(array) + index * size_of(type);
  if (type == DType::f32) {
    std::memcpy(element, &value, sizeof value);
    return;
  }
  const std::uint16_t bits = type == DType::f16 ? float_to_f16(value) : float_to_bf16(value);
  std::memcpy(element, &bits, sizeof bits);
}

}  // namespace tailrace
