#pragma once

#include "ptx/convert.cuh"
#include "ptx/shared.cuh"

namespace onchip {

// Scales eight E4M3 numbers, and rounds them to 16 bits each.
template <int kDtype>
ONCHIP_INLINE uint4 widened(u32 low, u32 high, float scale) {
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = ptx::unpack<kFloat16>(ptx::e4m3_to_halves((i < 2 ? low : high) >> i % 2 * 16));
    pairs[i] = ptx::pack<kDtype>(x.x * scale, x.y * scale);
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <int kDtype>
ONCHIP_INLINE void store_widened(u32 to, u32 low, u32 high, float scale) {
  const uint4 x = widened<kDtype>(low, high, scale);
  ptx::store_shared_16_bytes(to, {x.x, x.y, x.z, x.w});
}

}  // namespace onchip
