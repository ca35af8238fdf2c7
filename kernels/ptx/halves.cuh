// Arithmetic on two float16 numbers at once.
#pragma once

#include "common/portable.h"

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

}  // namespace onchip::ptx
