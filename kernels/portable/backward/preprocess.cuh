// The backward preprocess: each row's delta and RowSoftmax.
#pragma once

#include "common/element.cuh"
#include "portable/backward/row_softmax.cuh"
#include "ptx/control.cuh"

namespace onchip {

// Some lanes share kTokens tokens of one head, whose loads are all under way at once.
template <int kOutType, int kTokens>
ONCHIP_INLINE void write_deltas(const PreprocessParams& params, RowIndex first) {
  constexpr int kLanes = PreprocessParams::kLanesPerRow;
  constexpr int kWidth = kConfig.width;
  View out = params.out, d_out = params.d_out;
  out.dtype = kOutType;
  d_out.dtype = kConfig.dtype;
  float sums[kTokens] = {};
#pragma unroll 1
  for (int column = threadIdx.x % kLanes * kWidth; column < params.dim; column += kLanes * kWidth) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const RowIndex at{first.batch, min(first.token + token, params.tokens - 1), first.head};
      const auto x = Elements<kWidth>::read(out, at.in(out, column));
      const auto y = Elements<kWidth>::read(d_out, at.in(d_out, column));
      // Rows that are only padding have output 0, and their d_out may be anything.
      for (int i = 0; i < kWidth; ++i) sums[token] = x.x[i] == 0 ? sums[token] : fmaf(x.x[i], y.x[i], sums[token]);
    }
  }
  float own = 0;
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    for (int mask = kLanes / 2; mask > 0; mask /= 2) sums[token] += __shfl_xor_sync(ptx::kAllLanes, sums[token], mask);
    if (threadIdx.x % kLanes == token) own = sums[token];
  }
  const RowIndex at{first.batch, first.token + static_cast<int>(threadIdx.x % kLanes), first.head};
  if (threadIdx.x % kLanes >= kTokens || at.token >= params.tokens) return;
  if (params.d_lse.present()) own -= params.d_lse.as<const float>()[at.in(params.d_lse)];
  params.delta.as<float>()[at.in(params.delta)] = own;
}

ONCHIP_INLINE void write_deltas(const PreprocessParams& params, i64 group) {
  constexpr int kTokens = PreprocessParams::kTokensPerGroup;
  RowIndex first = RowIndex::of(min(group, params.groups - 1), ceil_div(params.tokens, kTokens), params.heads);
  first.token = group < params.groups ? first.token * kTokens : params.tokens;
  if (params.out.dtype != kFloat32) return write_deltas<kConfig.dtype, kTokens>(params, first);
#pragma unroll 1
  for (int done = 0; done < kTokens; done += 2, first.token += 2) write_deltas<kFloat32, 2>(params, first);
}

extern "C" __global__ void __launch_bounds__(PreprocessParams::kThreads, kConfig.score.bias != 0 ? 3 : 4)
    onchip_backward_preprocess(const __grid_constant__ PreprocessParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const i64 thread = i64{blockIdx.x} * PreprocessParams::kThreads + threadIdx.x;
  for (i64 i = thread; i < params.counter_count; i += i64{gridDim.x} * PreprocessParams::kThreads)
    params.counters[i] = 0;
  const int warp = ptx::uniform(threadIdx.x / 32) * gridDim.x + blockIdx.x;
  if (warp < params.softmax.warps) RowSoftmaxWriter(params.softmax, warp).prefetch();
  if (params.groups > 0) write_deltas(params, thread / PreprocessParams::kLanesPerRow);
  if (warp < params.softmax.warps) RowSoftmaxWriter(params.softmax, warp).run();
}

}  // namespace onchip
