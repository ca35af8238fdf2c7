// The kernel before the backward pass. It expects kWidth, the elements that a lane reads at once, and what
// row_softmax.cuh does.
#pragma once

#include "common/element.cuh"
#include "portable/backward/row_softmax.cuh"
#include "ptx/control.cuh"

namespace onchip {

ONCHIP_INLINE void write_delta(const DeltaParams& params, i64 row) {
  constexpr int kLanes = DeltaParams::kLanesPerRow;
  const bool exists = row < params.rows;
  const RowIndex at = RowIndex::of(row, params.tokens, params.heads);
  float sum = 0;
#pragma unroll 2
  for (int column = threadIdx.x % kLanes * kWidth; exists && column < params.dim; column += kLanes * kWidth) {
    const auto out = Elements<kWidth>::read(params.out, at.in(params.out, column));
    const auto d_out = Elements<kWidth>::read(params.d_out, at.in(params.d_out, column));
    // Rows that are only padding have output 0, and their d_out may be anything.
    for (int i = 0; i < kWidth; ++i) sum = out.x[i] == 0 ? sum : fmaf(out.x[i], d_out.x[i], sum);
  }
  for (int mask = kLanes / 2; mask > 0; mask /= 2) sum += __shfl_xor_sync(ptx::kAllLanes, sum, mask);
  if (!exists || threadIdx.x % kLanes != 0) return;
  if (params.d_lse.present()) sum -= params.d_lse.as<const float>()[at.in(params.d_lse)];
  params.delta.as<float>()[at.in(params.delta)] = sum;
}

extern "C" __global__ void __launch_bounds__(DeltaParams::kThreads, 4)
    onchip_delta(const __grid_constant__ DeltaParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const i64 thread = i64{blockIdx.x} * DeltaParams::kThreads + threadIdx.x;
  for (i64 i = thread; i < params.counter_count; i += i64{gridDim.x} * DeltaParams::kThreads) params.counters[i] = 0;
  const int block = blockIdx.x - params.softmax.blocks;
  if (block >= 0)
    return write_delta(params, (i64{block} * DeltaParams::kThreads + threadIdx.x) / DeltaParams::kLanesPerRow);
  const int warp = blockIdx.x * (DeltaParams::kThreads / 32) + ptx::uniform(threadIdx.x / 32);
  if (warp < params.softmax.warps) RowSoftmaxWriter(params.softmax, warp).run();
}

}  // namespace onchip
