// Online softmax for a thread's two rows, when P and V are E4M3 and each block of V has a scale.
#pragma once

#include "common/online_softmax.cuh"

namespace onchip {

// A score s counts as 2^(gain * s + shift). The block's values are their stored numbers times 2^exponent.
struct BlockScales {
  static constexpr float kTop = 5;

  float gain[2];
  float base[2];  // lift + shift
  float lift;     // exponent + kTop
  float unscale;  // 2^-exponent; negated where the running max may fall
};

// It turns scores into P times V's scale. The running max follows that product, and maps the largest to 2^kTop: high in
// the range of E4M3, so that small ones survive, but with room for the max to rise lazily, as in OnlineSoftmax. The max
// can also fall, or one heavy key would flush all that follow it to zero.
//
// kCentred says that most rows have a positive score in each block, which makes their maximum cheaper to find.
//
// If the keys' values have exponents of their own, the scores come lifted by how far those lie above the block's, and
// `for_each_lift(visit)` calls visit(register, lift). Such a block must let the max fall, and have an unscale near 0.
template <bool kCentred>
class ScaledSoftmax {
 public:
  template <int kCount, typename Lifts>
  ONCHIP_INLINE void start(float (&scores)[kCount], BlockScales scales, Lifts for_each_lift) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      max_[r] = fmaxf(level(fragment::quad_max(fragment::row_max(scores, r)), scales, r), kMinusInfinity);
      sum_[r] = 0;
    }
    float offset[2];
    settle(scores, scales, offset);
    sum_lifted(scores, scales, offset, for_each_lift);
    exponentiate(scores, scales, offset);
    set_ceilings(scales);
  }

  // If it returns true, the output so far must be multiplied by `correction`. It always does where the max may fall.
  template <int kCount, typename Lifts>
  ONCHIP_INLINE bool update(float (&scores)[kCount], BlockScales scales, float (&correction)[2], Lifts for_each_lift) {
    float offset[2], highest[2];
    bool steady = scales.unscale > 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      highest[r] = kCentred ? fragment::row_max_if_positive<true>(scores, r) : fragment::row_max(scores, r);
      offset[r] = scales.base[r] - max_[r];
      steady &= fmaf(highest[r], scales.gain[r], offset[r]) <= ceiling_[r];
    }
    const bool moved = !__all_sync(ptx::kAllLanes, steady);
    if (moved) {
#pragma unroll
      for (int r = 0; r < 2; ++r) highest[r] = fragment::quad_max(highest[r]);
      if (kCentred && __any_sync(ptx::kAllLanes, !(highest[0] > 0) | !(highest[1] > 0))) {
#pragma unroll
        for (int r = 0; r < 2; ++r) highest[r] = fragment::quad_max(fragment::row_max(scores, r));
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float top = level(highest[r], scales, r);
        const float lowest = fmaxf(top, max_[r] + ptx::log2(total(r)) + scales.lift - kDepth);
        const float next = fmaxf(scales.unscale < 0 ? fminf(max_[r], lowest) : max_[r], top);
        correction[r] = next == max_[r] ? 1.F : ptx::exp2(max_[r] - next);
        sum_[r] *= correction[r];
        max_[r] = next;
      }
      set_ceilings(scales);
      settle(scores, scales, offset);
      sum_lifted(scores, scales, offset, for_each_lift);
    }
    exponentiate(scores, scales, offset);
    return moved;
  }

  // The row's sum of exponentials is total * 2^offset. A row without keys has total 0.
  ONCHIP_INLINE float total(int r) const { return fragment::quad_sum(sum_[r]); }
  ONCHIP_INLINE float offset(int r) const { return max_[r] - kTop; }

 private:
  static constexpr float kTop = BlockScales::kTop;
  static constexpr float kCeiling = 8.8F;  // 448, the most that E4M3 holds
  static constexpr float kDepth = 45;      // bits below the total; lower P no longer counts, and sums could overflow

  // A key that outweighs all before it must become the max, because only that survives rounding exactly. A ceiling of
  // NaN sends every block down the slow path.
  ONCHIP_INLINE void set_ceilings(const BlockScales& scales) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float ceiling = fminf(fmaxf(ptx::log2(sum_[r]) + (scales.lift + (2 - kTop)), kTop + 0x1p-8F), kCeiling);
      ceiling_[r] = fabsf(max_[r]) < kExtreme ? ceiling : __int_as_float(0x7fffffff);
    }
  }

  static ONCHIP_INLINE float level(float score, const BlockScales& scales, int r) {
    return __fadd_rn(__fmul_rn(score, scales.gain[r]), scales.base[r] - kTop);
  }

  // Computes the offsets for a new max. A huge or infinite one is subtracted here, from scores rounded just as it was.
  template <int kCount>
  ONCHIP_INLINE void settle(float (&scores)[kCount], BlockScales& scales, float (&offset)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) offset[r] = scales.base[r] - max_[r];
    if (__all_sync(ptx::kAllLanes, (fabsf(max_[0]) < kExtreme) & (fabsf(max_[1]) < kExtreme))) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float finite = max_[r] == kMinusInfinity ? 0.F : max_[r];
#pragma unroll
      for (int n = 0; n < kCount / 2; ++n) {
        float& score = scores[fragment::index(r, n)];
        score = level(score, scales, r) - finite;
      }
      scales.gain[r] = 1;
      offset[r] = kTop;
    }
  }

  // It takes exponentials of its own: a branch after the usual ones would cost every block 3%.
  template <int kCount, typename Lifts>
  ONCHIP_INLINE void sum_lifted(const float (&scores)[kCount], const BlockScales& scales, const float (&offset)[2],
                                Lifts for_each_lift) {
    for_each_lift([&](int i, float lift) {
      const int r = fragment::half(i);
      return sum_[r] += ptx::exp2(fmaf(scores[i], scales.gain[r], offset[r]) - (fmaxf(lift, 0) + scales.lift - kTop));
    });
  }

  template <int kCount>
  ONCHIP_INLINE void exponentiate(float (&scores)[kCount], const BlockScales& scales, const float (&offset)[2]) {
    float sum[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = fragment::half(i);
      scores[i] = ptx::exp2(fmaf(scores[i], scales.gain[r], offset[r]));
      sum[r] = i == fragment::index(r, 0) ? scores[i] : sum[r] + scores[i];
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) sum_[r] = fmaf(sum[r], fabsf(scales.unscale), sum_[r]);
  }

  float max_[2];      // log2 of P times V's scale
  float ceiling_[2];  // log2 of the largest result that needs no new max
  float sum_[2];      // of P without V's scale, over this thread's columns
};

}  // namespace onchip
