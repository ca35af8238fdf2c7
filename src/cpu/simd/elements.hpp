// The element types of tensors. Conversions round to nearest even, and have no branches so that loops vectorise.
#pragma once

#include "cpu/simd/vector.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

struct Float32 {
  using Stored = float;
  ONCHIP_INLINE static float widen(float stored) { return stored; }
  ONCHIP_INLINE static float narrow(float value) { return value; }
};

struct BFloat16 {
  using Stored = u16;

  ONCHIP_INLINE static float widen(u16 stored) { return std::bit_cast<float>(u32{stored} << 16); }

  ONCHIP_INLINE static u16 narrow(float value) {
    const u32 bits = std::bit_cast<u32>(value);
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return (is_nan ? 0x7FC00000U : bits + 0x7FFFU + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Stored = u16;
  static constexpr u32 kBiasGap = (127U - 15U) << 23;

  ONCHIP_INLINE static float widen(u16 stored) {
    const u32 magnitude = stored & 0x7FFFU;
    const u32 normal = (magnitude << 13) + (magnitude >= 0x7C00U ? 2 * kBiasGap : kBiasGap);
    const u32 subnormal = std::bit_cast<u32>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return std::bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | (stored & 0x8000U) << 16);
  }

  ONCHIP_INLINE static u16 narrow(float value) {
    const u32 bits = std::bit_cast<u32>(value);
    const u32 magnitude = bits & 0x7FFFFFFFU;
    const u32 normal = lesser((magnitude - kBiasGap + 0xFFFU + (magnitude >> 13 & 1)) >> 13, 0x7C00U);
    // The last bit of a float near 1/2 is worth 2^-24, as is that of a subnormal half.
    const u32 subnormal = std::bit_cast<u32>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<u32>(0.5F);
    const u32 number = magnitude < std::bit_cast<u32>(0x1p-14F) ? subnormal : normal;
    return (magnitude > 0x7F800000U ? 0x7E00U : number) | (bits >> 16 & 0x8000U);
  }
};

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
