// Adding E4M3 products, the tensor cores drop whatever lies 13 bits below their running sum. So the sums are set aside
// in shared memory now and then, as BF16. What that rounding leaves stays in the registers, and nothing is lost.
#pragma once

#include "common/store.cuh"

namespace onchip {

class LongSums {
 public:
  ONCHIP_INLINE void clear() { any_ = false; }

  // The caller scales its own part.
  ONCHIP_INLINE void scale_rows(const float (&factors)[2]) {
    for (int r = 0; r < 2; ++r) factors_[r] *= factors[r];
  }

  template <int kCount>
  ONCHIP_INLINE void set_aside(float (&sums)[kCount], Staging* store) {
    const u32 own = address(store);
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      u32 pairs[4] = {};
      if (any_) read(pairs, own + first * kBytesPerSum);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* pair = sums + first + 2 * i;
        add(pair, pairs[i], any_ ? factors_[i % 2] : 0);
        pairs[i] = ptx::pack<kBFloat16>(pair[0], pair[1]);
        add(pair, pairs[i], -1);
      }
      ptx::store_shared_16_bytes(own + first * kBytesPerSum, pairs);
    }
    any_ = true;
    factors_[0] = factors_[1] = 1;
  }

  // Makes `sums` whole, and frees the store.
  template <int kCount>
  ONCHIP_INLINE void take_back(float (&sums)[kCount], const Staging* store) const {
    if (!any_) return;
    const u32 own = address(store);
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      u32 pairs[4];
      read(pairs, own + first * kBytesPerSum);
#pragma unroll
      for (int i = 0; i < 4; ++i) add(sums + first + 2 * i, pairs[i], factors_[i % 2]);
    }
    __syncwarp();
  }

 private:
  static constexpr int kBytesPerSum = 2 * 32;  // over the warp

  static ONCHIP_INLINE u32 address(const Staging* store) { return ptx::shared_address(store) + 16 * ptx::lane_here(); }

  static ONCHIP_INLINE void read(u32 (&pairs)[4], u32 from) {
    const uint4 x = ptx::load_shared_16_bytes(from);
    pairs[0] = x.x, pairs[1] = x.y, pairs[2] = x.z, pairs[3] = x.w;
  }

  static ONCHIP_INLINE void add(float* pair, u32 packed, float factor) {
    const float2 x = ptx::unpack<kBFloat16>(packed);
    pair[0] = fmaf(x.x, factor, pair[0]);
    pair[1] = fmaf(x.y, factor, pair[1]);
  }

  bool any_;
  float factors_[2] = {};  // that what is set aside has yet to be multiplied by
};

}  // namespace onchip
