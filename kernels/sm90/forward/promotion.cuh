// Accumulator promotion. When they add E4M3 products, the tensor cores drop whatever lies 13 bits below the
// accumulator. So it is moved to shared memory now and then, as BF16. The error of that rounding stays in the
// registers, and nothing is lost.
#pragma once

#include "common/store.cuh"
#include "sm90/common/shared_tile.cuh"

namespace onchip {

// One warp's promoted sums. All state is in shared memory, because the main loop has no registers to spare.
struct PromotedSums {
  Staging* store;
  // The rescaling that each thread's two promoted rows are still owed; negative while nothing is promoted.
  float2* pending;

  ONCHIP_INLINE void clear() const { own_factors() = {-1, -1}; }

  // The caller rescales the registers itself.
  ONCHIP_INLINE void scale_rows(const float (&factors)[2]) const {
    own_factors() = {own_factors().x * factors[0], own_factors().y * factors[1]};
  }

  template <int kCount>
  ONCHIP_INLINE void promote(float (&sums)[kCount]) const {
    add_back(sums);
    const u32 own = address();
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* pair = sums + first + 2 * i;
        pairs[i] = ptx::pack<kBFloat16>(pair[0], pair[1]);
        add(pair, pairs[i], -1);
      }
      ptx::store_shared_16_bytes(own + first * kBytesPerSum, pairs);
    }
    own_factors() = {1, 1};
  }

  // Adds the promoted part back to `sums`, and frees the store.
  template <int kCount>
  ONCHIP_INLINE void add_back(float (&sums)[kCount]) const {
    const u32 own = address();
    const float factors[2] = {own_factors().x, own_factors().y};
    const bool any = holds_any();
    clear();
    if (!any) return;
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      u32 pairs[4];
      read(pairs, own + first * kBytesPerSum);
#pragma unroll
      for (int i = 0; i < 4; ++i) add(sums + first + 2 * i, pairs[i], factors[i % 2]);
    }
    __syncwarp();
  }

 private:
  static constexpr int kBytesPerSum = 2 * 32;  // over the warp

  ONCHIP_INLINE u32 address() const { return ptx::shared_address(store) + 16 * ptx::lane_here(); }
  ONCHIP_INLINE float2& own_factors() const { return pending[ptx::lane_here()]; }
  // A factor keeps its sign even if it becomes 0.
  ONCHIP_INLINE bool holds_any() const { return !__any_sync(ptx::kAllLanes, __float_as_int(own_factors().x) < 0); }

  static ONCHIP_INLINE void read(u32 (&pairs)[4], u32 from) {
    const uint4 x = ptx::load_shared_16_bytes(from);
    pairs[0] = x.x, pairs[1] = x.y, pairs[2] = x.z, pairs[3] = x.w;
  }

  static ONCHIP_INLINE void add(float* pair, u32 bits, float factor) {
    const float2 x = ptx::unpack<kBFloat16>(bits);
    pair[0] = fmaf(x.x, factor, pair[0]);
    pair[1] = fmaf(x.y, factor, pair[1]);
  }
};

}  // namespace onchip
