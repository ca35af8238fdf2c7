// The score function of every GPU kernel: scale, softcap, the caller's function, bias, and then ALiBi.
#pragma once

#include "common/function/argument.cuh"
#include "common/mask_layout.h"
#include "common/score_mod.h"
#include "common/sequences.h"
#include "ptx/math.cuh"

namespace onchip {

// Where a score stands. Rows and keys count from the start of their sequence.
struct ScoreSite {
  const Sequence& sequence;
  int head, row, key;

  ONCHIP_INLINE function::Site for_function() const { return function::Site::of(sequence, head, row, key); }
};

struct ScoreInputs {
  const ScoreParams& params;
  const function::Values& values;

  // From the parameters in a kernel's argument.
  template <typename Params>
  static ONCHIP_INLINE ScoreInputs of(const Params& all) {
    return {all.score, function_values(all)};
  }
};

// What the score function reads from global memory for a head. A loader can fetch it ahead of time.
struct HeadTerms {
  float slope;
  function::Terms of_function;
};

// It is made for one site and evaluated at constant offsets from there, so a fragment pays for its coordinates once.
template <ScoreKind kKind>
class ScoreMod {
 public:
  static ONCHIP_INLINE HeadTerms read(ScoreInputs inputs, int sequence, int head) {
    HeadTerms terms{};
    const View& slopes = inputs.params.slopes;
    if constexpr (kKind.alibi)
      terms.slope = slopes.as<const float>()[slopes.offset(sequence, 0, head)] * inputs.params.slope_unit;
    if constexpr (kKind.function.scores) terms.of_function = function::head_terms(inputs.values, {sequence, head});
    return terms;
  }

  ONCHIP_INLINE ScoreMod(ScoreInputs inputs, const ScoreSite& site, HeadTerms terms)
      : params_(inputs.params),
        values_(inputs.values),
        terms_(terms),
        site_(site.for_function()),
        distance_(site.sequence.lengths.position(site.row) - site.key) {}

  ONCHIP_INLINE ScoreMod(ScoreInputs inputs, const ScoreSite& site)
      : ScoreMod(inputs, site, read(inputs, site.sequence.index, site.head)) {}

  // `bias` is ignored if the kind has none.
  ONCHIP_INLINE Score operator()(float product, float bias, int row_offset, int key_offset) const {
    Score score = capped(product);
    if constexpr (kKind.function.scores) {
      const Score own = function::score(values_, site_at(row_offset, key_offset), terms_.of_function, score.value);
      score.value = kKind.bias != 0 ? __fadd_rn(own.value, bias) : own.value;
      if constexpr (kKind.function.nonlinear) score.derivative *= own.derivative;
    } else if constexpr (kKind.bias != 0) {
      score.value = fmaf(score.value, params_.outer, bias);
    }
    if constexpr (kKind.alibi) {
      score.value = fmaf(-terms_.slope, fabsf(distance_ + (row_offset - key_offset)), score.value);
    }
    return score;
  }

  // These two are about a load of the score function; see function::derivative_by.
  template <int kNode>
  ONCHIP_INLINE float derivative_by(float product, int row_offset, int key_offset) const {
    return function::derivative_by<kNode>(values_, site_at(row_offset, key_offset), terms_.of_function,
                                          capped(product).value);
  }

  template <int kNode>
  ONCHIP_INLINE i64 place_of(float product, int row_offset, int key_offset) const {
    return function::place_of<kNode>(values_, site_at(row_offset, key_offset), terms_.of_function,
                                     capped(product).value);
  }

 private:
  ONCHIP_INLINE Score capped(float product) const {
    // Fused into what follows, this product would round differently from kernel to kernel.
    if constexpr (kKind.odd_scale) return {__fmul_rn(product, params_.inner), 1};
    if constexpr (!kKind.softcap) return {product, 1};
    const float value = ptx::tanh(product * params_.inner);
    return {value, fmaf(-value, value, 1.F)};
  }

  ONCHIP_INLINE function::Site site_at(int row_offset, int key_offset) const {
    return {site_.batch, site_.head, site_.row, site_.key, site_.first_position, row_offset, key_offset};
  }

  const ScoreParams& params_;
  const function::Values& values_;
  HeadTerms terms_;
  function::Site site_;
  float distance_;
};

}  // namespace onchip
