// The score function of score.h, and its derivative.
#pragma once

#include "common/score.h"
#include "ptx/math.cuh"

namespace onchip {

template <bool kSoftcap, bool kOddScale>
ONCHIP_INLINE float shaped_score(float product, const ScoreParams& params) {
  if constexpr (kSoftcap) return ptx::tanh(product * params.inner);
  return kOddScale ? product * params.inner : product;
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

// A huge LSE is too coarse to give its weights back. Erring upwards makes them 0 rather than infinite.
ONCHIP_INLINE float base_two_lse(float lse) {
  const float scaled = lse * kLog2e;
  return fabsf(scaled) > 0x1p22F ? fmaf(fabsf(scaled), 0x1p-21F, scaled) : scaled;
}

// What gives a row its weights back when added to its base-2 scores. A bias can leave a finite LSE that overflows.
ONCHIP_INLINE float biased_shift(float lse) {
  return lse * kLog2e != ptx::minus_infinity() ? -base_two_lse(lse) : ptx::minus_infinity();
}

}  // namespace onchip
