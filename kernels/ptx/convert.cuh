// Conversions between float32 and the 16-bit types.
#pragma once

#include "common/view.h"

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

}  // namespace onchip::ptx
