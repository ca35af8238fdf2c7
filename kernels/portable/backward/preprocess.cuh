// The backward preprocess: each row's delta and RowSoftmax, and each KV head's centre.
#pragma once

#include "common/element.cuh"
#include "portable/backward/centres.cuh"
#include "ptx/control.cuh"
#include "ptx/global.cuh"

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
  ptx::store_relaxed(params.delta.as<u32>() + at.in(params.delta), __float_as_uint(own));
}

// Neighbouring warps are on different SMs, so that few groups still spread over all of them.
ONCHIP_INLINE int warp_among(int cta, int ctas) { return ptx::uniform(threadIdx.x / 32) * ctas + cta; }

ONCHIP_INLINE void write_deltas(const PreprocessParams& params) {
  constexpr int kTokens = PreprocessParams::kTokensPerGroup, kGroups = PreprocessParams::kGroupsPerWarp;
  const int staying_before = min(params.staying_stride.ceil(blockIdx.x), params.staying);
  const bool stays = staying_before < params.staying && params.staying_stride.remainder(blockIdx.x) == 0;
  const int ctas = stays ? params.staying : gridDim.x - params.staying;
  const int end = stays ? params.order.size : params.lead;
  const int first_warp = warp_among(stays ? staying_before : blockIdx.x - staying_before, ctas);
#pragma unroll 1
  for (int begin = (stays ? params.lead : 0) + kGroups * first_warp; begin < end;
       begin += kGroups * ctas * params.row_warps) {
    const int group = begin + ptx::lane_here() / PreprocessParams::kLanesPerRow;
    const RowOrder::Item item = params.order.at(min(group, end - 1));
    RowIndex first{item.batch, group < end ? item.group * kTokens : params.tokens, item.head};
    if (params.out.dtype != kFloat32) {
      write_deltas<kConfig.dtype, kTokens>(params, first);
      continue;
    }
#pragma unroll 1
    for (int done = 0; done < kTokens; done += 2, first.token += 2) write_deltas<kFloat32, 2>(params, first);
  }
}

ONCHIP_INLINE void fill(u32* words, i64 count, u32 value, int threads) {
#pragma unroll 1
  for (i64 i = blockIdx.x * threads + threadIdx.x; i < count; i += gridDim.x * threads) words[i] = value;
}

template <typename Visit>
ONCHIP_INLINE void for_each_writer(const PreprocessParams& params, Visit visit) {
#pragma unroll 1
  for (int warp = warp_among(blockIdx.x, gridDim.x); warp < params.softmax.warps;
       warp += gridDim.x * params.row_warps) {
    visit(RowSoftmaxWriter(params, warp));
  }
}

// Here neighbouring warps are on one SM, since they share the lines of K.
ONCHIP_INLINE void write_centres(const PreprocessParams& params) {
  const int warps = blockDim.x / 32 - params.row_warps;
#pragma unroll 1
  for (int warp = blockIdx.x * warps + ptx::uniform(threadIdx.x / 32) - params.row_warps; warp < params.centres.warps;
       warp += gridDim.x * warps) {
    CentreWriter(params, warp).run();
  }
}

extern "C" __global__ void __launch_bounds__(kConfig.most_threads(), 1)
    onchip_backward_preprocess(const __grid_constant__ WithFunctions<PreprocessParams> argument) {
  const PreprocessParams& params = argument.params;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because the backward kernel may have none
  if (ptx::uniform(threadIdx.x / 32) >= params.row_warps) return write_centres(params);
  for_each_writer(params, [](const RowSoftmaxWriter& writer) { writer.prefetch(); });
  fill(params.counters, params.counter_count, 0, 32 * params.row_warps);
  fill(params.delta.as<u32>(), params.pending_count, kPendingDelta, 32 * params.row_warps);
  write_deltas(params);
  for_each_writer(params, [](const RowSoftmaxWriter& writer) { writer.run(); });
}

}  // namespace onchip
