// The score function of score.h, and its derivative.
#pragma once

#include "common/score.h"
#include "ptx/math.cuh"

namespace onchip {

template <bool kSoftcap, bool kOddScale>
ONCHIP_INLINE float shaped_score(float product, const ScoreParams& params) {
  if constexpr (kSoftcap) return ptx::tanh(product * params.inner);
  return kOddScale ? __fmul_rn(product, params.inner) : product;  // fused into what follows, it would round otherwise
}

// Of the shaped score.
ONCHIP_INLINE float softcap_slope(float shaped) { return fmaf(-shaped, shaped, 1.F); }

ONCHIP_INLINE float with_bias(float shaped, float bias, const ScoreParams& params) {
  return fmaf(shaped, params.outer, bias);
}

ONCHIP_INLINE float alibi_slope(const ScoreParams& params, int sequence, int head) {
  return params.slopes.as<const float>()[params.slopes.offset(sequence, 0, head)] * params.slope_unit;
}

ONCHIP_INLINE float with_alibi(float score, float slope, float distance) {
  return fmaf(-slope, fabsf(distance), score);
}

}  // namespace onchip
