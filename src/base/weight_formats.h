// The kinds of WeightFormat, and the numbers of MXFP4 and NVFP4.
#pragma once

#include <bit>
#include <cstdint>

#include "base/half.h"
#include "base/stored_matrix.h"

namespace tailrace {

constexpr bool is_fp4(WeightFormat format) { return format == WeightFormat::mxfp4 || format == WeightFormat::nvfp4; }
constexpr bool is_8_bit(WeightFormat format) { return format == WeightFormat::fp8 || format == WeightFormat::int8; }

/// Twice the value of an E2M1 code.
constexpr int doubled_fp4(unsigned code) {
  const auto magnitude = static_cast<int>((0xc8643210U >> (code % 8 * 4)) & 15U);
  return code < 8 ? magnitude : -magnitude;
}

/// A stored scale, without NVFP4's global one. It is exact in bf16. MXFP4's least, 2^-127, marks a group of zeros, and
/// reads as 0. NVFP4's have no sign.
TAILRACE_HOST_DEVICE inline float fp4_scale(WeightFormat format, std::byte stored) {
  constexpr std::uint32_t kNan = 0x7fc00000;
  const auto bits = static_cast<std::uint32_t>(stored);
  if (format == WeightFormat::mxfp4) return std::bit_cast<float>(bits == 0xff ? kNan : bits << 23U);
  if ((bits & 0x7fU) == 0x7f) return std::bit_cast<float>(kNan);
  return 256 * f16_to_float(static_cast<std::uint16_t>((bits & 0x7fU) << 7U));
}

}  // namespace tailrace
