// A decode warp's queries, as the left operand of its products.
#pragma once

#include "common/fragment.cuh"
#include "portable/decode/params.h"
#include "ptx/shared.cuh"

namespace onchip {

inline constexpr DecodeConfig kConfig = ONCHIP_CONFIG;
inline constexpr CacheFormat kCache = kConfig.source.format;
inline constexpr bool kFp8Cache = kConfig.source.fp8_cache();
inline constexpr int kHeadDim = kConfig.head_dim;
inline constexpr int kValueDim = kConfig.v_dim;
inline constexpr int kHeadWarps = kConfig.head_warps;
inline constexpr int kWarps = kConfig.warps;
inline constexpr int kWarpKeys = kConfig.warp_keys;
inline constexpr int kStages = kConfig.stages;
inline constexpr int kDepth = kConfig.padded(kHeadDim);
// One instruction widens E4M3 to float16, and none to bfloat16.
inline constexpr int kProductType = kFp8Cache ? kFloat16 : kConfig.dtype;

class DecodeQueries {
 public:
  // Returns what the row's scores must be multiplied by. In FP8, a lane's four columns of a step are neighbours, as
  // they are for the keys.
  ONCHIP_INLINE float load(int half, const u16* row) {
    const u32* pairs = reinterpret_cast<const u32*>(row) + ptx::lane() % 4 * (kFp8Cache ? 2 : 1);
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      held_[2 * i + half] = 8 * i < kHeadDim ? pairs[kFp8Cache ? i / 2 * 8 + i % 2 : 4 * i] : 0;
    }
    return kProductType == kConfig.dtype ? 1 : fit_into_halves(half);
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
