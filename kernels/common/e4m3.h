// E4M3 conversions in software, for the CPU and for GPUs older than sm_89. They give the bits that cvt does. Likewise
// for E8M0, the power of two that scales a block of MXFP8.
#pragma once

#include "common/portable.h"

namespace onchip {

inline constexpr u32 kE4M3NaN = 0x7F;
inline constexpr u32 kE4M3BiasGap = (127U - 7U) << 23;  // between the exponents of float32 and of E4M3

// Rounds to nearest even. What is too large becomes 448, also if infinite; NaN stays NaN.
ONCHIP_CONSTEXPR u32 float_to_e4m3(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  const u32 magnitude = bits & 0x7FFFFFFFU;
  const u32 normal = min((magnitude - kE4M3BiasGap + 0x7FFFFU + (magnitude >> 20 & 1)) >> 20, kE4M3NaN - 1);
  // The last bit of a float near 2^14 is worth 2^-9, as is that of a subnormal E4M3.
  const u32 subnormal =
      __builtin_bit_cast(u32, __builtin_bit_cast(float, magnitude) + 0x1p14F) - __builtin_bit_cast(u32, 0x1p14F);
  const u32 number = magnitude < __builtin_bit_cast(u32, 0x1p-6F) ? subnormal : normal;
  return (magnitude > 0x7F800000U ? kE4M3NaN : number) | (bits >> 24 & 0x80U);
}

// The float16 bits of the lowest byte's value over 256: with its fields moved into place, only the bias differs.
ONCHIP_CONSTEXPR u32 e4m3_to_half_over_256(u32 byte) {
  return (byte & kE4M3NaN) == kE4M3NaN ? 0x7FFF : (byte & 0x80) << 8 | (byte & 0x7F) << 7;
}

// Rounds a positive number up, so that no value of its block is cut off. Infinity becomes NaN.
ONCHIP_CONSTEXPR u8 float_to_e8m0(float scale) {
  return static_cast<u8>((__builtin_bit_cast(u32, scale) + 0x7FFFFFU) >> 23);
}

// The top bit of the mantissa makes 255 a NaN, and 0 the subnormal 2^-127.
ONCHIP_CONSTEXPR float e8m0_to_float(u32 byte) {
  return __builtin_bit_cast(float, byte << 23 | (byte == 0 || byte == 255 ? 1U << 22 : 0));
}

}  // namespace onchip
