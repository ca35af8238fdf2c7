// The combine kernel, for split-KV and for onchip_merge: each warp joins one row's results over disjoint keys.
#pragma once

#include "common/element.cuh"
#include "portable/combine/params.h"
#include "ptx/control.cuh"
#include "ptx/math.cuh"

namespace onchip {

inline constexpr CombineConfig kConfig = ONCHIP_CONFIG;
inline constexpr bool kStacked = kConfig.stacked;
inline constexpr int kWidth = kConfig.width;

struct CombinedRow {
  const CombineParams& params;
  RowIndex at;

  ONCHIP_INLINE float lse_of(int part, i64 further = 0) const {
    const View& lse = params.views[kStacked ? 0 : part].lse;
    return lse.as<float>()[at.in(lse) + (kStacked ? part * params.lse_part_stride : 0) + further];
  }

  ONCHIP_INLINE Elements<kWidth> out_of(int part, int column) const {
    View out = params.views[kStacked ? 0 : part].out;
    if constexpr (kStacked) out.dtype = kFloat32;
    return Elements<kWidth>::read(out, at.in(out, column) + (kStacked ? part * params.out_part_stride : 0));
  }

  ONCHIP_INLINE void merge() const {
    float top = kMinusInfinity;
    for (int part = ptx::lane(); part < params.parts; part += 32) top = fmaxf(top, lse_of(part));
    for (int mask = 16; mask > 0; mask /= 2) top = fmaxf(top, __shfl_xor_sync(ptx::kAllLanes, top, mask));

    float total = 0;
    for (int column = ptx::lane() * kWidth; column < params.dim; column += 32 * kWidth) {
      Elements<kWidth> sum;
      total = 0;
#pragma unroll 8
      for (int part = 0; part < params.parts; ++part) {
        const float lse = lse_of(part);
        const Elements<kWidth> out = out_of(part, column);
        const bool has_keys = lse != kMinusInfinity;  // if not, its output may be anything
        const float rest = kStacked && params.lse_rests != 0 ? lse_of(part, params.lse_rests) : 0;
        const float weight = has_keys ? ptx::exp2((lse - top + rest) * kLog2e) : 0;
        total += weight;
        for (int i = 0; i < kWidth; ++i) sum.x[i] += has_keys ? weight * out.x[i] : 0;
      }
      for (float& x : sum.x) x *= total == 0 ? 0 : ptx::reciprocal(total);
      sum.write(params.result.out, at.in(params.result.out, column));
    }
    __syncwarp();  // the result may lie where a part does
    if (params.result.lse.present() && ptx::lane() == 0) {
      params.result.lse.as<float>()[at.in(params.result.lse)] = top + ptx::log2(total) * kLn2;
    }
  }
};

extern "C" __global__ void __launch_bounds__(CombineParams::kThreads)
    onchip_combine(const __grid_constant__ CombineParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const i64 step = i64{gridDim.x} * CombineParams::kRowsPerCta;
  for (i64 row = i64{blockIdx.x} * CombineParams::kRowsPerCta + threadIdx.x / 32; row < params.rows; row += step) {
    CombinedRow{params, RowIndex::of(row, params.tokens, params.heads)}.merge();
  }
}

}  // namespace onchip
