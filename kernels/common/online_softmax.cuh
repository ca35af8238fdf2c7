// Online softmax for a thread's two rows. Before normalisation, P is 2^(gain * (score - running max)).
#pragma once

#include "common/fragment.cuh"
#include "ptx/math.cuh"

namespace onchip {

// Past this size of gain * max, its rounding error would show in P, because a fused multiply-add exposes it.
inline constexpr float kExtreme = 4096;

// Raising the running max costs a pass over the output, so it is raised lazily: only when a new maximum would carry a
// noticeable part of its row. That key then has P = 1, which rounding to 16 bits leaves exact.
class OnlineSoftmax {
 public:
  // Lets update() take the first scores too, where code size counts for more than speed.
  ONCHIP_INLINE void reset() {
    not_negative_ = false;
    max_[0] = max_[1] = kMinusInfinity;
    sum_[0] = sum_[1] = 0;
  }

  // Turns a tile's first block of scores into P.
  template <int kCount>
  ONCHIP_INLINE void start(float (&scores)[kCount], float gain) {
    float offset[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      max_[r] = fmaxf(fragment::quad_max(fragment::row_max(scores, r)), kMinusInfinity);
      offset[r] = max_[r] * gain;
    }
    subtract_if_extreme(scores, offset);
    exponentiate<true>(scores, gain, offset);
  }

  // Likewise for later scores. If it returns true, the output so far must be multiplied by `correction`.
  template <int kCount>
  ONCHIP_INLINE bool update(float (&scores)[kCount], float gain, float (&correction)[2]) {
    float offset[2];
    const bool moved = raise(scores, gain, offset, correction);
    exponentiate(scores, gain, offset);
    return moved;
  }

  // The two halves of update(). All its branches are in the first, so the second can be interleaved with a product.
  template <int kCount>
  ONCHIP_INLINE bool raise(float (&scores)[kCount], float gain, float (&offset)[2], float (&correction)[2]) {
    float highest[2];
    bool steady = true;
    if (ptx::kHasMaxOfThree && not_negative_) {
#pragma unroll
      for (int r = 0; r < 2; ++r) highest[r] = fragment::row_max_if_positive(scores, r);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) highest[r] = fragment::row_max(scores, r);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      offset[r] = max_[r] * gain;
      // Without a branch, and false for NaN.
      steady &= (fmaf(highest[r], gain, -offset[r]) <= headroom(r)) & (fabsf(offset[r]) < kExtreme);
    }
    const bool moved = !__all_sync(ptx::kAllLanes, steady);
    if (moved) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float grown = fmaxf(max_[r], fragment::quad_max(highest[r]));
        correction[r] = grown == max_[r] ? 1.F : ptx::exp2((max_[r] - grown) * gain);
        sum_[r] *= correction[r];
        max_[r] = grown;
        offset[r] = grown * gain;
      }
      subtract_if_extreme(scores, offset);
    }
    return moved;
  }

  template <bool kFirst = false, int kCount>
  ONCHIP_INLINE void exponentiate(float (&scores)[kCount], float gain, const float (&offset)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = fragment::half(i);
      scores[i] = ptx::exp2(fmaf(scores[i], gain, -offset[r]));
      sum_[r] = kFirst && i == fragment::index(r, 0) ? scores[i] : sum_[r] + scores[i];
    }
  }

  // The row's sum of exponentials is total * 2^offset. A row without keys has total 0.
  ONCHIP_INLINE float total(int r) const { return fragment::quad_sum(sum_[r]); }
  ONCHIP_INLINE float offset(int r, float gain) const { return __fmul_rn(max_[r], gain); }

 private:
  // The log2 of the largest P that needs no new max: twice the thread's sum so far, which is about half of its row's,
  // and within the range of float16.
  ONCHIP_INLINE float headroom(int r) const { return fminf(fmaxf(ptx::log2(sum_[r]) + 1, 0.F), 8.F); }

  // The rare, exact path for a huge or infinite max: subtract before scaling.
  template <int kCount>
  ONCHIP_INLINE void subtract_if_extreme(float (&scores)[kCount], float (&offset)[2]) {
    if constexpr (ptx::kHasMaxOfThree) not_negative_ = __all_sync(ptx::kAllLanes, (max_[0] >= 0) & (max_[1] >= 0));
    if (__all_sync(ptx::kAllLanes, (fabsf(offset[0]) < kExtreme) & (fabsf(offset[1]) < kExtreme))) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float finite = max_[r] == kMinusInfinity ? 0.F : max_[r];
#pragma unroll
      for (int n = 0; n < kCount / 2; ++n) scores[fragment::index(r, n)] -= finite;
      offset[r] = 0;
    }
  }

  bool not_negative_;  // every running max in the warp, so negative scores cannot raise one
  float max_[2];
  float sum_[2];  // over this thread's columns only
};

}  // namespace onchip
