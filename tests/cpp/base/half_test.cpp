#include "base/half.h"

#include <gtest/gtest.h>

namespace tailrace {
namespace {

/// Every finite value against the format's definition, and every rounding edge between neighbours.
void check_format(int fraction_bits, float (*widen)(std::uint16_t), std::uint16_t (*narrow)(float)) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int infinity = (2 * bias + 1) << fraction_bits;
  const auto defined = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int significand = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  };
  for (const int sign_bit : {0, 0x8000}) {
    const float sign = sign_bit == 0 ? 1 : -1;
    for (int bits = 0; bits < infinity; ++bits) {
      const int code = sign_bit | bits;
      ASSERT_EQ(widen(code), sign * defined(bits));
      ASSERT_EQ(narrow(widen(code)), code);
      const auto midpoint = static_cast<float>(sign * (defined(bits) + defined(bits + 1)) / 2);
      ASSERT_EQ(narrow(std::nextafter(midpoint, 0.0F)), code);
      ASSERT_EQ(narrow(midpoint), code + bits % 2);
      ASSERT_EQ(narrow(std::nextafter(midpoint, sign * INFINITY)), code + 1);
    }
    EXPECT_EQ(widen(sign_bit | infinity), sign * INFINITY);
    EXPECT_EQ(narrow(sign * INFINITY), sign_bit | infinity);
  }
  EXPECT_TRUE(std::isnan(widen(infinity + 1)));
  for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(nan)))));
  }
}

TEST(Half, Float16FollowsItsDefinition) { check_format(10, f16_to_float, float_to_f16); }
TEST(Half, Bfloat16FollowsItsDefinition) { check_format(7, bf16_to_float, float_to_bf16); }

}  // namespace
}  // namespace tailrace
