// Online softmax for a thread's two rows, when P and V are E4M3 and each block of V has a scale.
//
// It takes no exponentials. The bits of a float are close to its logarithm, so P's byte is a linear function of the
// score, rounded. That is off by 3.2% (RMS), where rounding an exact P to E4M3 is off by 2.7%. Rows are divided by the
// sum of P as it was stored, which the tensor cores find, so a key that dominates its row has no error at all.
#pragma once

#include "common/online_softmax.cuh"

namespace onchip {

// For each row, log2 of P as it is stored is gain * score + offset.
struct ScoreLine {
  float gain[2], offset[2];
};

// P is stored times the scale of its block of V, which is 2^exponent. The running max follows that product, and maps
// the largest to 2^kTop: high in the range of E4M3, so that small ones survive, but with room for the max to rise
// lazily, as in OnlineSoftmax. The max can also fall, or one heavy key would flush all that follow it to zero.
//
// kCentred says that most rows have a positive score in each block, which makes their maximum cheaper to find.
template <bool kCentred>
class ScaledSoftmax {
 public:
  struct Block {
    float exponent;
    bool promotes;  // the max falls as far as suits this block
    bool uneven;    // its keys have exponents of their own, above the block's, which are part of the scores
  };

  ONCHIP_INLINE void reset() {
    for (int r = 0; r < 2; ++r) reference_[r] = kMinusInfinity, total_[r] = 0;
    least_exponent_ = -kMinusInfinity;
  }

  // Takes the running max out of the scores' line. If the max moves, it calls rescale(correction, fell) for the output
  // so far.
  template <int kCount, typename Rescale>
  ONCHIP_INLINE void follow(float (&scores)[kCount], ScoreLine& line, Block block, Rescale rescale) {
    float highest[2];
    if (!stays(scores, line, block.exponent, !block.promotes, highest)) move(scores, highest, line, block, rescale);
  }

  // The same if the max need not move, and `may` holds in all lanes. Otherwise it changes nothing, and returns false.
  template <int kCount>
  ONCHIP_INLINE bool stays(const float (&scores)[kCount], ScoreLine& line, float exponent, bool may) const {
    float highest[2];
    return stays(scores, line, exponent, may, highest);
  }

  // Gives P as the left operand of P V, which wants a thread's four keys of a row side by side. V's keys are permuted
  // to match, so no shuffle is needed.
  template <int kCount>
  static ONCHIP_INLINE void round(u32 (&p)[kCount / 4], const float (&scores)[kCount], const ScoreLine& line) {
#pragma unroll
    for (int word = 0; word < kCount / 4; ++word) {
      const int r = word % 2, first = word / 2 * 8 + 2 * r;
      const auto at = [&](int i) { return code(scores[first + i], line, r); };
      p[word] = ptx::round_to_bytes(at(0), at(1), at(4), at(5));
    }
  }

  // `sum` is of the whole row, and without V's scale.
  ONCHIP_INLINE void add(int r, float sum, float factor = 1) { total_[r] = fmaf(sum, factor, total_[r]); }

  // The row's sum of P is total * 2^offset. A row without keys has total 0.
  ONCHIP_INLINE float total(int r) const { return total_[r]; }
  ONCHIP_INLINE float offset(int r) const { return reference_[r]; }

 private:
  struct Review {
    bool falls = false, is_extreme = false;
  };

  static constexpr float kTop = 6;
  static constexpr float kExtremeOffset = 0x1p20F;  // from here on, its rounding could take P past the largest code
  // The max is reviewed in the block after it rose by kLeap bits, and in one whose values are far smaller.
  static constexpr float kLeap = 7;
  // A reviewed max falls if a row's block lies kLag bits below it. It stops kSlack above, or it would soon rise again.
  static constexpr float kLag = 4, kSlack = 2;
  static constexpr float kDepth = 45 - kTop;  // bits below the total; lower P no longer counts, and sums could overflow

  // Between two powers of two, E4M3 runs straight and so above the exponential, by 0.46 of a step on average. Taking
  // off a little less than half a step cancels that, and leaves the powers themselves exact.
  static constexpr float kCodesInOctave = 8;
  static constexpr float kCodeOfOne = 7 * kCodesInOctave - 0.45F;
  static constexpr float kLargestCode = 126.49F;  // the next is NaN

  static ONCHIP_INLINE float code(float score, const ScoreLine& line, int r) {
    return fmaf(score, kCodesInOctave * line.gain[r], fmaf(line.offset[r], kCodesInOctave, kCodeOfOne));
  }

  // In `highest`, NaN counts as the largest.
  template <int kCount>
  ONCHIP_INLINE bool stays(const float (&scores)[kCount], ScoreLine& line, float exponent, bool may,
                           float (&highest)[2]) const {
    const ScoreLine unmoved{{line.gain[0], line.gain[1]},
                            {line.offset[0] - reference_[0], line.offset[1] - reference_[1]}};
    bool steady = may & (exponent >= least_exponent_);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      highest[r] = kCentred ? fragment::row_max_if_positive<true>(scores, r) : fragment::row_max<true>(scores, r);
      steady &= code(highest[r], unmoved, r) <= kLargestCode;
    }
    if (!__all_sync(ptx::kAllLanes, steady)) return false;
    line = unmoved;
    return true;
  }

  template <int kCount, typename Rescale>
  ONCHIP_INLINE void move(float (&scores)[kCount], float (&highest)[2], ScoreLine& line, Block block, Rescale rescale) {
    for (int r = 0; r < 2; ++r) highest[r] = fragment::quad_max_or_nan(highest[r]);
    if (kCentred && __any_sync(ptx::kAllLanes, (highest[0] == 0) | (highest[1] == 0))) {
#pragma unroll
      for (int r = 0; r < 2; ++r) highest[r] = fragment::quad_max_or_nan(fragment::row_max<true>(scores, r));
    }
    float top[2], next[2];
    bool is_simple = !block.promotes & (block.exponent >= least_exponent_);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      top[r] = level(highest[r], line, r);
      next[r] = reference_[r];
      is_simple &=
          (fabsf(top[r]) < kExtreme) & (top[r] <= reference_[r] + kLeap) & (fabsf(line.offset[r]) < kExtremeOffset);
    }
    Review review;
    if (__all_sync(ptx::kAllLanes, is_simple)) {
      least_exponent_ = fmaxf(least_exponent_, block.exponent - 2);
    } else {
      review = look_closer(highest, top, next, line, block);
    }
    float correction[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      next[r] = fmaxf(next[r], top[r]);
      correction[r] = next[r] == reference_[r] ? 1.F : ptx::exp2(reference_[r] - next[r]);
      total_[r] *= correction[r];
      reference_[r] = next[r];
    }
    rescale(correction, review.falls);
    if (review.is_extreme) return subtract_max(scores, line);
    for (int r = 0; r < 2; ++r) line.offset[r] -= finite_reference(r);
  }

  // For all but a small rise of the max. It lowers `next` where that falls.
  ONCHIP_INLINE Review look_closer(const float (&highest)[2], float (&top)[2], float (&next)[2], ScoreLine& line,
                                   Block block) {
    enum : u32 { kSees = 1, kLags = 2, kLeaps = 4, kIsExtreme = 8 };
    const bool reviews = block.exponent < least_exponent_;
    u32 found = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // A block must leave no trace in a row that sees none of it, whatever its scales are.
      if (highest[r] == kMinusInfinity) line.gain[r] = 1, line.offset[r] = 0, top[r] = kMinusInfinity;
      if (!(top[r] < -kMinusInfinity)) total_[r] = kNaN;  // P's bytes cannot carry it
      const float most = fmaxf(top[r], reference_[r]);
      const bool is_extreme =
          (fabsf(most) >= kExtreme && most != kMinusInfinity) || fabsf(line.offset[r]) >= kExtremeOffset;
      found |= (top[r] != kMinusInfinity ? kSees : 0) | (reviews && top[r] < reference_[r] - kLag ? kLags : 0) |
               (top[r] > reference_[r] + kLeap ? kLeaps : 0) | (is_extreme ? kIsExtreme : 0);
    }
    found = __reduce_or_sync(ptx::kAllLanes, found);
    const bool sees = (found & kSees) != 0, falls = sees && (block.promotes || (found & kLags) != 0);
    if (sees) least_exponent_ = fmaxf(reviews ? kMinusInfinity : least_exponent_, block.exponent - 2);
    if ((found & (kLeaps | kIsExtreme)) != 0 || (sees && block.uneven)) least_exponent_ = -kMinusInfinity;
#pragma unroll
    for (int r = 0; r < 2 && falls; ++r)
      next[r] = fminf(next[r], fmaxf(top[r] + kSlack, next[r] + ptx::log2(total_[r]) + block.exponent - kDepth));
    return {falls, (found & kIsExtreme) != 0};
  }

  // The reference that would map this score to 2^kTop.
  static ONCHIP_INLINE float level(float score, const ScoreLine& line, int r) {
    return __fadd_rn(__fmul_rn(score, line.gain[r]), line.offset[r] - kTop);
  }

  ONCHIP_INLINE float finite_reference(int r) const { return reference_[r] == kMinusInfinity ? 0.F : reference_[r]; }

  // A huge max is subtracted from scores that are rounded just as it was.
  template <int kCount>
  ONCHIP_INLINE void subtract_max(float (&scores)[kCount], ScoreLine& line) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      scores[i] = level(scores[i], line, fragment::half(i)) - finite_reference(fragment::half(i));
    line = {{1, 1}, {kTop, kTop}};
  }

  float reference_[2];  // the running max of log2 of P times V's scale, less kTop
  float total_[2];
  float least_exponent_;  // a block with a lower one reviews the max
};

}  // namespace onchip
