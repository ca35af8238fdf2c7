// Writes the gradient of a captured tensor from its CapturedSums.
#pragma once

#include "portable/backward/params.h"
#include "ptx/control.cuh"

namespace onchip {

ONCHIP_INLINE float total_at(const CapturedSums& sums, i64 place) {
  const u32 word = sums.words[place];
  if (sums.pass == CapturedSums::kAddFloats) return __uint_as_float(word);
  if (!isfinite(__uint_as_float(word))) return kNaN;
  return ldexp(static_cast<double>(sums.integers[place]), -CapturedSums::exponent_for(word));
}

extern "C" __global__ void __launch_bounds__(FinishCapturedParams::kThreads)
    onchip_finish_captured(const __grid_constant__ FinishCapturedParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const i64 place = i64{blockIdx.x} * FinishCapturedParams::kThreads + threadIdx.x;
  if (place >= params.elements) return;
  const function::Tensor& gradient = params.gradient;
  float* to = static_cast<float*>(gradient.data);
  u64 rest = place;
#pragma unroll
  for (int side = function::kMostSides - 1; side >= 0; --side) {
    to += static_cast<i64>(rest % gradient.sizes[side]) * gradient.strides[side];
    rest /= gradient.sizes[side];
  }
  *to = total_at(params.sums, place) + (params.accumulate ? *to : 0);
}

}  // namespace onchip
