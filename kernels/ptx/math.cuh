// Arithmetic that takes one instruction.
#pragma once

#include "common/portable.h"

namespace onchip::ptx {

// Whether one instruction gives the largest of three integers.
inline constexpr bool kHasMaxOfThree = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100;

ONCHIP_INLINE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ONCHIP_INLINE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ONCHIP_INLINE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ONCHIP_INLINE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ONCHIP_INLINE float sqrt(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ONCHIP_INLINE float min_or_nan(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

ONCHIP_INLINE float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// Rounds to the nearest integers from 0 to 255, with `a` in the lowest byte; NaN becomes 0. It takes two instructions.
ONCHIP_INLINE u32 round_to_bytes(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .s32 a, b, c, d; .reg .b32 high;"
      " cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      " cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// A word with `count` bits set from bit `first` on. Neither may pass 32, but their sum may.
ONCHIP_INLINE u32 bit_run(u32 first, u32 count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, %1, %2;" : "=r"(bits) : "r"(first), "r"(count));
  return bits;
}

}  // namespace onchip::ptx
