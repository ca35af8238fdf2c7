// The score function of every GPU kernel: scale, softcap, bias, ALiBi, and then the mask.
#pragma once

#include "common/mask_layout.h"
#include "common/score_mod.h"
#include "common/sequences.h"
#include "ptx/math.cuh"

namespace onchip {

// Where a score stands. Rows and keys count from the start of their sequence.
struct ScoreSite {
  const Sequence& sequence;
  int head, row, key;
};

// What the score function reads from global memory for a head. A loader can fetch it ahead of time.
struct HeadTerms {
  float slope;
};

struct Score {
  float value;
  float derivative;  // by the scaled q.k
};

// It is made for one site and evaluated at constant offsets from there, so a fragment pays for its coordinates once.
template <ScoreKind kKind>
class ScoreMod {
 public:
  static ONCHIP_INLINE HeadTerms read(const ScoreParams& params, int sequence, int head) {
    if constexpr (!kKind.alibi) return {};
    return {params.slopes.as<const float>()[params.slopes.offset(sequence, 0, head)] * params.slope_unit};
  }

  ONCHIP_INLINE ScoreMod(const ScoreParams& params, const ScoreSite& site, HeadTerms terms)
      : params_(params), terms_(terms), distance_(site.sequence.lengths.position(site.row) - site.key) {}

  ONCHIP_INLINE ScoreMod(const ScoreParams& params, const ScoreSite& site)
      : ScoreMod(params, site, read(params, site.sequence.index, site.head)) {}

  // `bias` is ignored if the kind has none.
  ONCHIP_INLINE Score operator()(float product, float bias, int row_offset, int key_offset) const {
    Score score{product, 1};
    // Fused into what follows, this product would round differently from kernel to kernel.
    if constexpr (kKind.odd_scale) score.value = __fmul_rn(product, params_.inner);
    if constexpr (kKind.softcap) {
      score.value = ptx::tanh(product * params_.inner);
      score.derivative = fmaf(-score.value, score.value, 1.F);
    }
    if constexpr (kKind.bias != 0) score.value = fmaf(score.value, params_.outer, bias);
    if constexpr (kKind.alibi) {
      score.value = fmaf(-terms_.slope, fabsf(distance_ + (row_offset - key_offset)), score.value);
    }
    return score;
  }

  // The mask, for one score. Main loops apply it to whole fragments, and only in blocks that it cuts: see
  // fragment::keep_columns and mask_bits.cuh.
  static ONCHIP_INLINE bool keeps(const Visibility& visibility, const PreparedMask& mask, const ScoreSite& site) {
    return visibility.keys_of(site.row, site.sequence.lengths).contains(site.key) &&
           (mask.words == nullptr || mask.keeps(mask.layout.plane(site.sequence.index, site.head), site.row, site.key));
  }

 private:
  const ScoreParams& params_;
  HeadTerms terms_;
  float distance_;
};

}  // namespace onchip
