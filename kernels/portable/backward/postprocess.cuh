// The backward postprocess: rounds dQ's sums, and adds up splits and the sinks' gradient, all in a fixed order.
#pragma once

#include "common/element.cuh"
#include "common/tile_shape.h"
#include "portable/backward/params.h"
#include "ptx/control.cuh"
#include "ptx/math.cuh"

namespace onchip {

inline constexpr PostprocessConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kWidth = kConfig.width;
inline constexpr int kRows = kConfig.rows;
inline constexpr int kSlabs = kConfig.slabs;

// A sink's gradient is -sum(its probability * delta). One CTA adds up a head, in a fixed order.
ONCHIP_INLINE void finish_sink(const PostprocessParams& params, int head) {
  __shared__ float warp_sums[PostprocessParams::kWarps];
  const PostprocessParams::Sinks& job = params.sinks;
  const float sink = job.sinks.as<const float>()[head * job.sinks.head_stride];
  const int tokens = params.sequences.tokens.queries;
  const i64 rows = i64{params.sequences.packed() ? 1 : params.sequences.count} * tokens;
  float sum = 0;
#pragma unroll 4
  for (i64 row = threadIdx.x; row < rows; row += PostprocessParams::kThreads) {
    RowIndex at = RowIndex::of(row, tokens, 1);
    at.head = head;
    const float lse = job.lse.as<const float>()[at.in(job.lse)];
    const float delta = job.delta.as<const float>()[at.in(job.delta)];
    if (lse != kMinusInfinity) sum -= ptx::exp2((sink - lse) * kLog2e) * delta;
  }
  for (int mask = 16; mask > 0; mask /= 2) sum += __shfl_xor_sync(ptx::kAllLanes, sum, mask);
  if (ptx::lane() == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  Elements<1> total;
  for (const float part : warp_sums) total.x[0] += part;
  total.put(job.d_sinks, head * job.d_sinks.head_stride, params.accumulate);
}

// A warp writes dQ for a few heads of the pair that ends on this token, if one does.
ONCHIP_INLINE void finish_pair(const PostprocessParams& params, RowIndex last) {
  constexpr int kHeads = PostprocessParams::kHeadsPerWarp;
  __shared__ alignas(16) float turned[PostprocessParams::kWarps][2][kSlabs * kSlabColumns];
  auto& rows = turned[threadIdx.x / 32];
  const PostprocessParams::Queries& job = params.queries;
  const Sequences& all = params.sequences;
  const int index = all.packed() ? all.holder_of(last.token) : static_cast<int>(last.batch);
  // A token outside every sequence is a pair by itself, which no tile visited.
  Sequence sequence{0, last.token, 0, {1, 0}};
  if (index >= 0) sequence = all.packed() ? all.piece(index) : all.unpacked(index);
  const int row = last.token - (all.packed() ? sequence.q_origin : 0);
  const int from_end = sequence.lengths.queries - 1 - row;
  if (from_end % 2 != 0) return;

  const int lane = ptx::lane();
  float4 quads[kHeads][kSlabs];
  bool visited[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const int head = min(last.head + h, params.heads - 1);
    const i64 pair = job.sums.end_pair(all, sequence, head) - 1 - from_end / 2;
    visited[h] = index >= 0 && job.sums.turns[job.sums.first_turn<kRows>(all, sequence, head) + from_end / kRows] > 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      quads[h][slab] = reinterpret_cast<const float4*>(job.sums.pairs)[(pair * kSlabs + slab) * 32 + lane];
    }
  }
  const int own_column = lane / 8 * 16 + (lane % 8 ^ QuerySums::swizzle(3 - from_end / 2 % 4));
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (last.head + h >= params.heads) break;
    __syncwarp();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float4 quad = visited[h] ? quads[h][slab] : float4{};
      const int column = slab * kSlabColumns + own_column;
      rows[0][column] = quad.x * job.scale;
      rows[1][column] = quad.y * job.scale;
      rows[0][column + 8] = quad.z * job.scale;
      rows[1][column + 8] = quad.w * job.scale;
    }
    __syncwarp();
    // Each half of the warp writes one token.
    const int second = lane / 16;
    const RowIndex at{last.batch, last.token - 1 + second, last.head + h};
    for (int column = lane % 16 * kWidth; column < job.dim && row + second > 0; column += 16 * kWidth) {
      Elements<kWidth>::read({rows[second], kFloat32}, column).put(job.d_q, at.in(job.d_q, column), params.accumulate);
    }
  }
}

ONCHIP_INLINE void finish_queries(const PostprocessParams& params, int cta) {
  // Last first: those sums are the likeliest to be in L2 still.
  const i64 warp = params.queries.warps - 1 - (i64{cta} * PostprocessParams::kWarps + threadIdx.x / 32);
  if (warp < 0) return;
  const int tokens = params.sequences.tokens.queries;
  const RowIndex at = RowIndex::of(warp, ceil_div(tokens, 2), ceil_div(params.heads, PostprocessParams::kHeadsPerWarp));
#pragma unroll 1
  for (int token = 2 * at.token; token < min(2 * at.token + 2, tokens); ++token) {
    finish_pair(params, {at.batch, token, at.head * PostprocessParams::kHeadsPerWarp});
  }
}

ONCHIP_INLINE void finish_splits(const PostprocessParams& params, const PostprocessParams::Splits& job, int cta) {
  const i64 first = (i64{cta} * PostprocessParams::kThreads + threadIdx.x) * kWidth;
  if (first >= job.elements) return;
  Elements<kWidth> sum;
#pragma unroll 4
  for (int split = 0; split < job.count; ++split) {
    sum += Elements<kWidth>::read({const_cast<float*>(job.parts), kFloat32}, split * job.elements + first);
  }
  const i64 row = first / job.dim;
  const RowIndex at = RowIndex::of(row, job.tokens, job.heads);
  sum.put(job.result, at.in(job.result, static_cast<int>(first - row * job.dim)), params.accumulate);
}

extern "C" __global__ void __launch_bounds__(PostprocessParams::kThreads, max(5 - kSlabs, 2))
    onchip_backward_postprocess(const __grid_constant__ PostprocessParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  int cta = blockIdx.x;
  if (cta < params.sinks.ctas) return finish_sink(params, cta);
  cta -= params.sinks.ctas;
  if (cta < params.queries.ctas) return finish_queries(params, cta);
  cta -= params.queries.ctas;
  if (cta < params.keys.ctas) return finish_splits(params, params.keys, cta);
  finish_splits(params, params.values, cta - params.keys.ctas);
}

}  // namespace onchip
