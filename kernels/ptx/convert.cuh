// Conversions between float32 and the narrower types.
#pragma once

#include "common/e4m3.h"
#include "common/view.h"
#include "ptx/halves.cuh"

namespace onchip::ptx {

// With kRectify, negative values become 0.
template <int kDtype, bool kRectify = false>
ONCHIP_INLINE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kDtype == kBFloat16 && kRectify) {
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kDtype == kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kRectify) {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <int kDtype>
ONCHIP_INLINE float2 unpack(u32 pair) {
  if constexpr (kDtype == kBFloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    float2 x;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(x.x), "=f"(x.y)
        : "r"(pair));
    return x;
  }
}

// `a` goes to the lowest byte. Rounds to nearest even and saturates to -128 .. 127; NaN becomes 0.
ONCHIP_INLINE u32 pack_int8(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .s32 a, b, c, d; .reg .b32 high;"
      " cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      " cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, high;}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// Bytes 0 and 2, exactly. The last bit of a float16 near 1024 is worth 1, and 0x6480 is 1024 + 128.
ONCHIP_INLINE u32 int8_to_halves(u32 bytes) {
  u32 biased;
  asm("lop3.b32 %0, %1, 0x00ff00ff, 0x64806480, 0x6a;" : "=r"(biased) : "r"(bytes));  // (a & b) ^ c
  return subtract_halves<kFloat16>(biased, 0x64806480);
}

#if __CUDA_ARCH__ >= 890
// `a` goes to the lowest byte. What is too large becomes 448, also if infinite; NaN stays NaN.
ONCHIP_INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// The same for two pairs of float16.
ONCHIP_INLINE u32 halves_to_e4m3(u32 first, u32 second) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
      " mov.b32 %0, {low, high};}"
      : "=r"(four)
      : "r"(first), "r"(second));
  return four;
}

// Exact. The low byte becomes the low half.
ONCHIP_INLINE u32 e4m3_to_halves(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
#else
ONCHIP_INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  return float_to_e4m3(a) | float_to_e4m3(b) << 8 | float_to_e4m3(c) << 16 | float_to_e4m3(d) << 24;
}

ONCHIP_INLINE u32 halves_to_e4m3(u32 first, u32 second) {
  const float2 low = unpack<kFloat16>(first), high = unpack<kFloat16>(second);
  return pack_e4m3(low.x, low.y, high.x, high.y);
}

ONCHIP_INLINE u32 e4m3_to_halves(u16 pair) {
  return multiply_halves(e4m3_to_half_over_256(pair) | e4m3_to_half_over_256(pair >> 8) << 16,
                         pack<kFloat16>(256, 256));
}
#endif

}  // namespace onchip::ptx
