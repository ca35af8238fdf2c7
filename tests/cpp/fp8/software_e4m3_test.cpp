// The software conversions of E4M3, against the format's definition.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>

#include "common/e4m3.h"

namespace onchip::e4m3_test {
namespace {

constexpr u32 kSign = 0x80, kLargest = 0x7E;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

float decoded(u32 magnitude, int mantissa_bits, int bias) {
  const int exponent = static_cast<int>(magnitude >> mantissa_bits);
  const u32 mantissa = magnitude % (1U << mantissa_bits) + (exponent > 0 ? 1U << mantissa_bits : 0);
  return std::ldexp(static_cast<float>(mantissa), max(exponent, 1) - bias - mantissa_bits);
}

float value_of(u32 code) { return decoded(code, 3, 7); }

void expect_rounds_to(float x, u32 code) {
  EXPECT_EQ(float_to_e4m3(x), code) << x;
  EXPECT_EQ(float_to_e4m3(-x), code | kSign) << -x;
}

TEST(E4M3, RoundsToNearestEvenAtEveryBoundary) {
  for (u32 code = 0; code < kLargest; ++code) {
    const float tie = (value_of(code) + value_of(code + 1)) / 2;
    expect_rounds_to(value_of(code), code);
    expect_rounds_to(std::nextafter(tie, 0.0F), code);
    expect_rounds_to(tie, code + code % 2);
    expect_rounds_to(std::nextafter(tie, kInfinity), code + 1);
    expect_rounds_to(std::nextafter(value_of(code + 1), 0.0F), code + 1);
  }
}

TEST(E4M3, SaturatesAndKeepsNaN) {
  for (const float x : {448.0F, 464.0F, 480.0F, 512.0F, std::numeric_limits<float>::max(), kInfinity}) {
    expect_rounds_to(x, kLargest);
  }
  expect_rounds_to(std::numeric_limits<float>::denorm_min(), 0);
  for (const u32 bits : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_EQ(float_to_e4m3(std::bit_cast<float>(bits)) & ~kSign, kE4M3NaN);
  }
}

TEST(E4M3, WidensEveryCodeExactly) {
  for (u32 code = 0; code <= kLargest; ++code) {
    const u32 half = e4m3_to_half_over_256(code);
    EXPECT_EQ(256 * decoded(half, 10, 15), value_of(code));
    EXPECT_EQ(e4m3_to_half_over_256(0xFF00 | kSign | code), half | 0x8000);
  }
  for (const u32 nan : {kE4M3NaN, kE4M3NaN | kSign}) EXPECT_GT(e4m3_to_half_over_256(nan) & 0x7FFF, 0x7C00);
}

}  // namespace
}  // namespace onchip::e4m3_test
