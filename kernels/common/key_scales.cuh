// Applies what the quantiser notes for single keys to a thread's scores. They are of kCount / 2 of a block's 24 keys
// for this lane, which place_in_block() lists side by side.
#pragma once

#include "common/fragment.cuh"
#include "common/quantized.h"

namespace onchip {

// A row's product with the lane's centre, from those with the centre's two rows.
template <int kType, typename Product>
ONCHIP_INLINE float centre_product(const Product* two) {
  return fmaf(static_cast<float>(two[1]), rest_unit(kType), static_cast<float>(two[0]));
}

// Gives each key its own scale and centre. `centres` are scaled already; unless kMixed, all lanes have the same.
// With kPaced each load waits for earlier results, or ptxas would hoist them all and spill.
template <bool kMixed, bool kPaced, int kCount>
ONCHIP_INLINE void restore_keys(float (&scores)[kCount], const float (&centres)[2], const KeyScale* own) {
  const uint2* pairs = reinterpret_cast<const uint2*>(own + ptx::lane_here() % 4 * (kQuantizedBlockKeys / 4));
  uint2 next = pairs[0];
#pragma unroll
  for (int first = 0; first < kCount; first += 4) {
    const KeyScale keys[] = {{next.x}, {next.y}};
    if (first + 4 < kCount)
      next = pairs[first / 4 + 1 + (kPaced && first > 0 ? ptx::zero_after(scores + first - 4) : 0)];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float of_lane = centres[fragment::half(i)];
      const float centre = kMixed ? __shfl_sync(ptx::kAllLanes, of_lane, keys[i % 2].bits, 4) : of_lane;
      scores[first + i] = fmaf(scores[first + i], keys[i % 2].scale(), centre);
    }
  }
}

// Calls visit(i, lift) for each register of the scores. The next loads wait for what that returns.
template <int kCount, typename Visit>
ONCHIP_INLINE void for_each_lift(const u16* lifts, Visit visit) {
  const u32* pairs = reinterpret_cast<const u32*>(lifts + ptx::lane_here() % 4 * (kQuantizedBlockKeys / 4));
  float results[4] = {};
#pragma unroll
  for (int first = 0; first < kCount; first += 4) {
    const float2 pair = ptx::unpack<kBFloat16>(pairs[first / 4 + ptx::zero_after(results)]);
#pragma unroll
    for (int i = 0; i < 4; ++i) results[i] = visit(first + i, i % 2 == 0 ? pair.x : pair.y);
  }
}

}  // namespace onchip
