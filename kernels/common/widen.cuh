// Turns the bytes of a cache into 16-bit keys and values, eight channels at a time.
#pragma once

#include "common/hadamard.cuh"
#include "common/key_source.h"
#include "ptx/convert.cuh"
#include "ptx/shared.cuh"

namespace onchip {

template <CacheFormat kFormat>
ONCHIP_INLINE float2 widened_pair(u32 four, int pair) {
  if constexpr (kFormat == kInt8Cache) {
    // The last bit of a float near 2^23 is worth 1.
    const auto one = [&](int i) { return __uint_as_float(__byte_perm(four ^ 0x80808080, 0x4b000000, 0x7650 + i)); };
    return {one(2 * pair) - (0x1p23F + 128), one(2 * pair + 1) - (0x1p23F + 128)};
  } else {
    return ptx::unpack<kFloat16>(ptx::e4m3_to_halves(four >> pair * 16));
  }
}

// Scales eight numbers, and rounds them to 16 bits each.
template <int kDtype, CacheFormat kFormat = kDynamicFp8Cache>
ONCHIP_INLINE uint4 widened(u32 low, u32 high, float scale) {
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = widened_pair<kFormat>(i < 2 ? low : high, i % 2);
    pairs[i] = ptx::pack<kDtype>(x.x * scale, x.y * scale);
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <int kDtype, CacheFormat kFormat = kDynamicFp8Cache>
ONCHIP_INLINE void store_widened(u32 to, u32 low, u32 high, float scale) {
  const uint4 x = widened<kDtype, kFormat>(low, high, scale);
  ptx::store_shared_16_bytes(to, {x.x, x.y, x.z, x.w});
}

// P = 0 would not cancel a NaN in V. So in an INT8 cache the key takes it over, and only rows that see the key get it.
// A score function could drop it there, so under one V keeps it too.
ONCHIP_INLINE float int8_key_scale(float k_scale, float v_scale) { return fmaf(v_scale, 0, k_scale); }
ONCHIP_INLINE float int8_value_scale(float v_scale, bool has_score_function) {
  return has_score_function || v_scale == v_scale ? v_scale : 0;
}

// A thread's part of a key that was rotated or offset. kLanes neighbouring lanes hold neighbouring pieces of eight
// channels, and each holds kPieces of them, 8 * kLanes channels apart. The whole warp must construct it.
template <CacheFormat kFormat, bool kOffset, int kDim, int kLanes, int kPieces>
class StoredKey {
 public:
  ONCHIP_INLINE StoredKey(const uint2* codes, float scale)
      : scale_(kRotated ? scale * recipe::rotation_gain(kDim) : scale) {
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) {
      const u32 four = i % 4 < 2 ? codes[i / 4].x : codes[i / 4].y;
      pairs_[i] = kRotated ? __byte_perm(four ^ 0x80808080, 0, i % 2 == 0 ? 0x4140 : 0x4342) - 0x00800080 : four;
    }
    if constexpr (kRotated) {
      hadamard::across_registers<1, 4>(pairs_);
#pragma unroll
      for (int distance = 1; distance < min(kLanes, kWidth / 8); distance *= 2)
        hadamard::across_lanes(pairs_, distance);
      hadamard::across_registers<4, 4 * kWidth / (8 * kLanes)>(pairs_);
    }
  }

  // The true key's eight channels from `column` on, which must exist.
  template <int kDtype>
  ONCHIP_INLINE uint4 piece(int index, int column, const KeyOffset& offset, int kv_head) const {
    float x[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 pair = pairs_[4 * index + i];
      const float2 two = kRotated ? last_butterfly(pair) : widened_pair<kFormat>(pair, i % 2);
      x[2 * i] = two.x, x[2 * i + 1] = two.y;
    }
    if constexpr (kRotated) hadamard::flip_signs(x, column / 8U);
    u32 halves[4];
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 more = kOffset ? *reinterpret_cast<const float4*>(offset.at(kv_head, column + i)) : float4{};
      const auto pack = [&](int at, float low, float high) {
        return ptx::finite_halves<kDtype>(ptx::pack<kDtype>(fmaf(x[at], scale_, low), fmaf(x[at + 1], scale_, high)));
      };
      halves[i / 2] = pack(i, more.x, more.y);
      halves[i / 2 + 1] = pack(i + 2, more.z, more.w);
    }
    return {halves[0], halves[1], halves[2], halves[3]};
  }

 private:
  static constexpr bool kRotated = kFormat == kInt8Cache;
  static constexpr int kWidth = recipe::rotation_width(kDim);

  static ONCHIP_INLINE float2 last_butterfly(u32 pair) {
    constexpr float kZero = 0x1p23F + 0x8000;
    const float even = __uint_as_float(__byte_perm(pair + 0x80008000, 0x4b000000, 0x7610));
    const float odd = __uint_as_float(__byte_perm(pair + 0x80008000, 0x4b000000, 0x7632));
    return {even - 2 * kZero + odd, even - odd};
  }

  // If rotated, each is an even channel plus 2^16 times the next. One integer sum then serves both, and is exact.
  u32 pairs_[4 * kPieces];
  float scale_;
};

}  // namespace onchip
