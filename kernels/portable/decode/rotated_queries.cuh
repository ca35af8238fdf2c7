// Makes a decode warp's queries the left operand of an integer product with INT8 keys, which then need no conversion.
#pragma once

#include "common/fragment.cuh"
#include "common/hadamard.cuh"
#include "ptx/warp_mma.cuh"

namespace onchip {

// Multiplies 16 channels of both rows by Sylvester's matrix on the tensor cores. A lane gives and gets channels
// 4 * (lane % 4) and the next three: x[2 * half + 4 * (i / 2) + i % 2] is the i-th.
template <int kDtype>
ONCHIP_INLINE void multiply_by_hadamard(float* x, const u32* queries) {
  constexpr u32 kOnes = kDtype == kBFloat16 ? 0x3f803f80 : 0x3c003c00;
  const int lane = ptx::lane_here();
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
    const int to = lane / 8 * 4 + 2 * tile + lane / 4 % 2;
    const auto entries = [&](int from) {
      return kOnes | (__popc(from & to) & 1) << 15 | static_cast<u32>(__popc((from + 1) & to)) << 31;
    };
    ptx::warp_multiply_add<kDtype>(x + 4 * tile, queries, entries(lane % 4 * 4), entries(lane % 4 * 4 + 2));
  }
}

// `held` comes with four registers of 16-bit numbers for each 16 channels. It leaves with two operands for each 32
// channels, `high` and then `low`, such that the rotated row is scale * (256 * high + low).
template <int kDtype, int kDim, int kCount>
ONCHIP_INLINE void rotate_into_bytes(u32 (&held)[kCount], float (&scales)[2]) {
  constexpr float kTop = 127 * 256;
  float x[2 * kCount] = {};
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    u32 flipped[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto flips = [&](int lane) {
        return recipe::sign_flips(2 * step + lane / 2, lane % 2 * 2 + i / 2) >> 15 << lane;
      };
      flipped[i] =
          held[4 * step + i] ^ ((flips(0) | flips(1) | flips(2) | flips(3)) << (15 - ptx::lane() % 4) & 0x80008000);
    }
    multiply_by_hadamard<kDtype>(x + 8 * step, flipped);
  }
  hadamard::across_registers<8, recipe::rotation_width(kDim) / 2>(x);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float largest = 0x1p-100F;
#pragma unroll
    for (int n = 0; n < kCount; ++n) largest = ptx::max_or_nan(largest, fabsf(x[fragment::index(half, n)]));
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2)
      largest = ptx::max_or_nan(largest, __shfl_xor_sync(ptx::kAllLanes, largest, lanes));
    const float step_size = largest * (1 / kTop), factor = ptx::reciprocal(step_size);
    scales[half] = fmaf(largest, 0, step_size * recipe::rotation_gain(kDim));  // NaN unless the row is finite
#pragma unroll
    for (int step = 0; step < kCount / 4; ++step) {
      // The last two bytes of this sum are `high`, and `low` plus 128.
      const auto bytes = [&](int i) {
        return __float_as_uint(fmaf(x[fragment::index(half, 4 * step + i)], factor, 0x1.8p23F + 128));
      };
      const u32 first = __byte_perm(bytes(0), bytes(1), 0x5140), second = __byte_perm(bytes(2), bytes(3), 0x5140);
      u32* const to = held + step / 2 * 8 + step % 2 * 2 + half;
      to[0] = __byte_perm(first, second, 0x7632);
      to[4] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
    }
  }
}

}  // namespace onchip
