// Arithmetic on two 16-bit numbers at once: float16, unless a type is given.
#pragma once

#include "common/view.h"

namespace onchip::ptx {

ONCHIP_INLINE u32 multiply_halves(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// a * b + c, rounded once.
ONCHIP_INLINE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  u32 sum;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

template <int kDtype>
ONCHIP_INLINE u32 subtract_halves(u32 a, u32 b) {
  // Before Hopper, BF16 has only a multiply-add.
  if constexpr (kDtype == kBFloat16) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));
  if constexpr (kDtype == kFloat16) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Turns what overflowed float16 into its largest number. BF16 is left as it is.
template <int kDtype>
ONCHIP_INLINE u32 finite_halves(u32 a) {
  if constexpr (kDtype == kFloat16) {
    asm("min.NaN.f16x2 %0, %0, %1; max.NaN.f16x2 %0, %0, %2;" : "+r"(a) : "r"(0x7bff7bff), "r"(0xfbfffbff));
  }
  return a;
}

}  // namespace onchip::ptx
