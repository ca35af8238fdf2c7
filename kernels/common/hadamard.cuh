// The steps of the rotation in rotation.h, for rows that are spread over a warp's lanes and registers. Sylvester's
// matrix is one butterfly for each bit of a channel's number, in any order.
#pragma once

#include "common/rotation.h"
#include "ptx/control.cuh"

namespace onchip::hadamard {

// Joins the registers that are kFirst, 2 * kFirst ... apart, below kEnd.
template <int kFirst, int kEnd, typename T, int kCount>
ONCHIP_INLINE void across_registers(T (&x)[kCount]) {
  if constexpr (kFirst < kEnd) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & kFirst) != 0) continue;
      const T low = x[i], high = x[i + kFirst];
      x[i] = low + high;
      x[i + kFirst] = low - high;
    }
    across_registers<2 * kFirst, kEnd>(x);
  }
}

// Joins each lane with the one `distance` apart.
template <typename T, int kCount>
ONCHIP_INLINE void across_lanes(T (&x)[kCount], int distance) {
  const T sign = (ptx::lane() & distance) != 0 ? -1 : 1;
#pragma unroll
  for (T& own : x) own = own * sign + __shfl_xor_sync(ptx::kAllLanes, own, distance);
}

// Of the eight channels from 8 * octet on.
ONCHIP_INLINE void flip_signs(float (&x)[8], u32 octet) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 flips = recipe::sign_flips(static_cast<int>(octet % 32), i / 2);
    x[i] = __uint_as_float(__float_as_uint(x[i]) ^ (i % 2 == 0 ? flips << 16 : flips & 0x80000000));
  }
}

}  // namespace onchip::hadamard
