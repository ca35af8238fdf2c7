// A decode warp's queries, as the left operand of its products.
#pragma once

#include "common/fragment.cuh"
#include "portable/decode/params.h"
#include "portable/decode/rotated_queries.cuh"
#include "ptx/shared.cuh"

namespace onchip {

inline constexpr DecodeConfig kConfig = ONCHIP_CONFIG;
inline constexpr CacheFormat kCache = kConfig.source.format;
inline constexpr bool kByteCache = kConfig.source.eight_bit_cache();
inline constexpr bool kTokenScales = kConfig.source.token_scales();
inline constexpr bool kOffsetKeys = kConfig.source.offset_keys;
inline constexpr int kHeadDim = kConfig.head_dim;
inline constexpr int kValueDim = kConfig.v_dim;
inline constexpr int kHeadWarps = kConfig.head_warps;
inline constexpr int kWarps = kConfig.warps;
inline constexpr int kWarpKeys = kConfig.warp_keys;
inline constexpr int kStages = kConfig.stages;
inline constexpr int kDepth = kConfig.padded(kHeadDim);
// A byte widens to float16 in fewer instructions than to bfloat16.
inline constexpr int kProductType = kByteCache ? kFloat16 : kConfig.dtype;

class DecodeQueries {
 public:
  // With a cache of bytes, a lane's four columns of a step are neighbours, as they are for the keys.
  ONCHIP_INLINE void load(int half, const u16* row) {
    const u32* pairs = reinterpret_cast<const u32*>(row) + ptx::lane() % 4 * (kByteCache ? 2 : 1);
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      held_[2 * i + half] = 8 * i < kHeadDim ? pairs[kByteCache ? i / 2 * 8 + i % 2 : 4 * i] : 0;
    }
  }

  // Of the rows as they were loaded, with a vector of kHeadDim floats.
  ONCHIP_INLINE void dot(float (&sums)[2], const float* vector) const {
    sums[0] = sums[1] = 0;
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const float4 y = reinterpret_cast<const float4*>(vector)[4 * step + ptx::lane() % 4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 low = ptx::unpack<kConfig.dtype>(held_[4 * step + half]);
        const float2 high = ptx::unpack<kConfig.dtype>(held_[4 * step + 2 + half]);
        sums[half] += low.x * y.x + low.y * y.y + high.x * y.z + high.y * y.w;
      }
    }
    for (float& sum : sums) sum = fragment::quad_sum(sum);
  }

  // Gives the rows the type of the product, and tells what their scores must then be multiplied by.
  ONCHIP_INLINE void convert(float (&scales)[2]) {
    if constexpr (kCache == kInt8Cache) {
      rotate_into_bytes<kConfig.dtype, kHeadDim>(held_, scales);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) scales[half] = kProductType == kConfig.dtype ? 1 : fit_into_halves(half);
    }
  }

  // Moves what the registers have no room for to the warp's own place in shared memory.
  ONCHIP_INLINE void park(u32 place) {
    parked_ = place + 16 * ptx::lane();
#pragma unroll
    for (int step = kHeldSteps; step < kDepth / 16; ++step) {
      const u32* x = held_ + 4 * step;
      ptx::store_shared_16_bytes(address(step), {x[0], x[1], x[2], x[3]});
    }
  }

  ONCHIP_INLINE void read(u32* to, int step) const {
    const u32* x = held_ + 4 * step;
    const uint4 all = step < kHeldSteps ? uint4{x[0], x[1], x[2], x[3]} : ptx::load_shared_16_bytes(address(step));
    to[0] = all.x, to[1] = all.y, to[2] = all.z, to[3] = all.w;
  }

 private:
  static constexpr int kHeldSteps = (kDepth - kConfig.parked_columns()) / 16;

  ONCHIP_INLINE u32 address(int step) const { return parked_ + (step - kHeldSteps) * 16 * 32; }

  // Turns a bfloat16 row into float16, exactly but for what lies 2^-28 below its largest. Returns the scale.
  ONCHIP_INLINE float fit_into_halves(int half) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) largest = __vmaxu2(largest, held_[2 * i + half] & 0x7f807f80);
    const float2 both = ptx::unpack<kBFloat16>(largest);
    const float scale = fminf(fmaxf(fragment::quad_max(fmaxf(both.x, both.y)), 0x1p-100F), 0x1p127F) * 0x1p-14F;
    const float factor = ptx::reciprocal(scale);
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      const float2 x = ptx::unpack<kBFloat16>(held_[2 * i + half]);
      held_[2 * i + half] = ptx::pack<kFloat16>(x.x * factor, x.y * factor);
    }
    return scale;
  }

  u32 held_[kDepth / 4];
  u32 parked_;
};

}  // namespace onchip
