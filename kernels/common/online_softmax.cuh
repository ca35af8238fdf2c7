// Softmax over blocks of keys, for a thread's two rows. The weight of score s is 2^(gain * s).
#pragma once

#include "common/fragment.cuh"
#include "ptx/math.cuh"

namespace onchip {

// Past this size of gain * max, its rounding error would show in P, because a fused multiply-add exposes it.
inline constexpr float kExtreme = 4096;

// Weights are taken relative to a reference score. Moving it costs a pass over the output, so it moves only when a new
// maximum would carry a noticeable share of its row. Such a key then has weight 1, which rounding to 16 bits leaves
// exact; a lesser one gains nothing from that.
class OnlineSoftmax {
 public:
  // Lets update() take the first scores too, where code size counts for more than speed.
  ONCHIP_INLINE void reset() {
    not_negative_ = false;
    reference_[0] = reference_[1] = kMinusInfinity;
    sum_[0] = sum_[1] = 0;
  }

  // Turns a tile's first scores into weights.
  template <int kCount>
  ONCHIP_INLINE void start(float (&scores)[kCount], float gain) {
    float offset[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      reference_[r] = fmaxf(fragment::quad_max(fragment::row_max(scores, r)), kMinusInfinity);
      offset[r] = reference_[r] * gain;
    }
    subtract_if_extreme(scores, offset);
    exponentiate<true>(scores, gain, offset);
  }

  // Likewise for later scores. If it returns true, the output so far must be multiplied by `correction`.
  template <int kCount>
  ONCHIP_INLINE bool update(float (&scores)[kCount], float gain, float (&correction)[2]) {
    float offset[2], highest[2];
    bool steady = true;
    if (not_negative_) {
#pragma unroll
      for (int r = 0; r < 2; ++r) highest[r] = fragment::row_max_if_positive(scores, r);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) highest[r] = fragment::row_max(scores, r);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      offset[r] = reference_[r] * gain;
      // Without a branch, and false for NaN.
      steady &= (fmaf(highest[r], gain, -offset[r]) <= headroom(r)) & (fabsf(offset[r]) < kExtreme);
    }
    const bool moved = !__all_sync(ptx::kAllLanes, steady);
    if (moved) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float grown = fmaxf(reference_[r], fragment::quad_max(highest[r]));
        correction[r] = grown == reference_[r] ? 1.F : ptx::exp2((reference_[r] - grown) * gain);
        sum_[r] *= correction[r];
        reference_[r] = grown;
        offset[r] = grown * gain;
      }
      subtract_if_extreme(scores, offset);
    }
    exponentiate<false>(scores, gain, offset);
    return moved;
  }

  // The row's weights add up to total * 2^offset. A row without keys has total 0.
  ONCHIP_INLINE float total(int r) const { return fragment::quad_sum(sum_[r]); }
  ONCHIP_INLINE float offset(int r, float gain) const { return __fmul_rn(reference_[r], gain); }

 private:
  // A weight may reach twice the thread's sum so far, which is about half of its row's, within the range of float16.
  ONCHIP_INLINE float headroom(int r) const { return fminf(fmaxf(ptx::log2(sum_[r]) + 1, 0.F), 8.F); }

  // The rare, exact way for huge or infinite references: subtract before scaling.
  template <int kCount>
  ONCHIP_INLINE void subtract_if_extreme(float (&scores)[kCount], float (&offset)[2]) {
    not_negative_ = __all_sync(ptx::kAllLanes, (reference_[0] >= 0) & (reference_[1] >= 0));
    if (__all_sync(ptx::kAllLanes, (fabsf(offset[0]) < kExtreme) & (fabsf(offset[1]) < kExtreme))) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float finite = reference_[r] == kMinusInfinity ? 0.F : reference_[r];
#pragma unroll
      for (int n = 0; n < kCount / 2; ++n) scores[fragment::index(r, n)] -= finite;
      offset[r] = 0;
    }
  }

  template <bool kFirst, int kCount>
  ONCHIP_INLINE void exponentiate(float (&scores)[kCount], float gain, const float (&offset)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = fragment::half(i);
      scores[i] = ptx::exp2(fmaf(scores[i], gain, -offset[r]));
      sum_[r] = kFirst && i == fragment::index(r, 0) ? scores[i] : sum_[r] + scores[i];
    }
  }

  bool not_negative_;  // all references in the warp, so that negative scores cannot move them
  float reference_[2];
  float sum_[2];  // over this thread's columns only
};

}  // namespace onchip
