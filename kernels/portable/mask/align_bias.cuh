// Copies a bias whose rows TMA cannot read in place.
#pragma once

#include "common/element.cuh"
#include "portable/mask/params.h"
#include "ptx/control.cuh"

namespace onchip {

inline constexpr AlignBiasConfig kConfig = ONCHIP_CONFIG;

template <typename Element>
ONCHIP_INLINE void copy_run(const AlignBiasParams& params, i64 run) {
  constexpr int kPerLane = AlignBiasParams::kRunColumns / 32;
  const i64 row = run / params.runs_in_row();
  const int first = static_cast<int>(run - row * params.runs_in_row()) * AlignBiasParams::kRunColumns + ptx::lane();
  const RowIndex at = RowIndex::of(row, params.sides.queries, params.sides.heads);
  const int spare = params.columns - params.sides.keys;  // these repeat the first key
  Element elements[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int key = clamped(first + 32 * i - spare, 0, params.sides.keys - 1);
    elements[i] = params.bias.as<const Element>()[at.in(params.bias, key)];
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (first + 32 * i < params.columns) params.copy.as<Element>()[row * params.columns + first + 32 * i] = elements[i];
  }
}

extern "C" __global__ void __launch_bounds__(AlignBiasParams::kThreads)
    onchip_align_bias(const __grid_constant__ AlignBiasParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const i64 step = i64{gridDim.x} * AlignBiasParams::kWarps;
  for (i64 run = i64{blockIdx.x} * AlignBiasParams::kWarps + threadIdx.x / 32; run < params.runs(); run += step) {
    kConfig.wide ? copy_run<u32>(params, run) : copy_run<u16>(params, run);
  }
}

}  // namespace onchip
