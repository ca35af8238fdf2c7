// The backward postprocess: rounds dQ's sums, and adds up splits and the sinks' gradient, all in a fixed order.
#pragma once

#include "common/element.cuh"
#include "common/tile_shape.h"
#include "portable/backward/true_sum.cuh"
#include "ptx/control.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"

namespace onchip {

inline constexpr PostprocessConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kWidth = kConfig.width;
inline constexpr int kRows = kConfig.rows;
inline constexpr int kSlabs = kConfig.slabs;
inline constexpr int kHalves = kConfig.halves;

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

// A warp writes dQ for a few tokens of a few heads.
class QueryWriter {
 public:
  ONCHIP_INLINE QueryWriter(const PostprocessParams& params, RowOrder::Item item)
      : params_(params),
        job_(params.queries),
        batch_(item.batch),
        first_head_(item.head / kHalves * kHeads),
        half_(item.head % kHalves) {}

  // It writes each pair that ends on one of these tokens.
  ONCHIP_INLINE void run(Range tokens) const {
    const Sequences& all = params_.sequences;
#pragma unroll 1
    while (tokens.begin < tokens.end) {
      const int index = all.packed() ? all.holder_of(tokens.begin) : batch_;
      // A token outside every sequence is a pair by itself, which no tile visits.
      Sequence sequence{0, tokens.begin, 0, {1, 0}};
      if (index >= 0) sequence = all.at(index);
      const int origin = all.packed() ? sequence.q_origin : 0;
      const Range rows{tokens.begin - origin, min(tokens.end - origin, sequence.lengths.queries)};
      if (rows.begin >= 0 && rows.size() > 0) finish_rows(sequence, origin, rows);  // else its offsets fall
      tokens.begin = max(origin + rows.end, tokens.begin + 1);
    }
  }

 private:
  static constexpr int kHeads = PostprocessParams::kHeadsPerWarp;
  static constexpr int kMostPairs = 32 / (2 * kHeads);
  static constexpr int kPairBytes = QuerySums::kPairBytes;

  ONCHIP_INLINE int head(int i) const { return min(first_head_ + i, params_.heads - 1); }
  // In the sums and among the centres, each half counts as a head.
  ONCHIP_INLINE int part_of(int head) const { return head * kHalves + half_; }

  ONCHIP_INLINE void wait_for_tiles(const Sequence& sequence) const {
    const u32 all = ceil_div(sequence.lengths.keys, kBackwardKeys) * job_.splits * QuerySums::kSenders * kHalves;
    // Without keys there may be no backward kernel, and then nothing has waited for the kernels before.
    if (all == 0) return ptx::wait_for_previous_kernel();
    const u32* arrivals =
        job_.sums.arrived + job_.sums.counter_of(sequence, job_.group_heads.floor(head(ptx::lane() % kHeads)));
    while (__any_sync(ptx::kAllLanes, ptx::load_acquire(arrivals) < all)) __nanosleep(500);
  }

  ONCHIP_INLINE void finish_rows(const Sequence& sequence, int origin, Range rows) const {
    const Sequences& all = params_.sequences;
    // Pairs count from the end of their sequence.
    const Range pairs{(sequence.lengths.queries - rows.end + 1) / 2, (sequence.lengths.queries - rows.begin + 1) / 2};
    wait_for_tiles(sequence);
    const int lane = ptx::lane_here();
    const i64 last_pair = (QuerySums::end_pair(all, sequence) - 1) * kPairBytes;
    const auto pair_of = [&](int h, int slab, int pair) {
      return job_.sums.first_slab(part_of(head(h)), kSlabs) + slab * job_.sums.slab_bytes() + last_pair -
             i64{pair} * kPairBytes;
    };
    // The lanes of a head take the lines of its pairs, which then arrive while the turns are read.
#pragma unroll 1
    for (int line = lane / kHeads; line < 4 * pairs.size(); line += 32 / kHeads) {
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::prefetch_line(pair_of(lane % kHeads, slab, pairs.begin + line / 4) + line % 4 * 128);
      }
    }
    const u32* const turns = job_.sums.turns + job_.sums.first_turn<kRows>(all, sequence, part_of(head(lane % kHeads)));
    if constexpr (kConfig.corrects) find_errors(sequence, origin, pairs, turns);
#pragma unroll 1
    for (int pair = pairs.begin; pair < pairs.end; ++pair) {
      float4 quads[kHeads][kSlabs];
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        for (int slab = 0; slab < kSlabs; ++slab) {
          quads[h][slab] = reinterpret_cast<const float4*>(pair_of(h, slab, pair))[lane];
        }
      }
      const u32 visited = __ballot_sync(ptx::kAllLanes, sequence.lengths.keys > 0 && turns[pair / (kRows / 2)] > 0);
      write_pair(quads, visited, pair, sequence.lengths.queries - 2 - 2 * pair, origin);
    }
  }

  // What to take out of a row of dQ: `error` times the centre of this number. See KeyCentres.
  struct Correction {
    float error;
    int centre;
  };

  static ONCHIP_INLINE Correction& correction(int pair, int second, int h) {
    __shared__ Correction all[PostprocessParams::kWarps][kMostPairs][2][kHeads];
    return all[threadIdx.x / 32][pair % kMostPairs][second][h];
  }

  // `turns` are those of the lane's head.
  ONCHIP_INLINE void find_errors(const Sequence& sequence, int origin, Range pairs, const u32* turns) const {
    const int lane = ptx::lane_here();
    const int pair = pairs.begin + lane / (2 * kHeads), second = lane / kHeads % 2, h = lane % kHeads;
    const int row = sequence.lengths.queries - 2 - 2 * pair + second, block = pair / (kRows / 2);
    float error = 0;
    const int centre = part_of(job_.centres.number(sequence.index, job_.group_heads.floor(head(h))));
    if (pair < pairs.end && row >= 0 && sequence.lengths.keys > 0 &&
        (job_.centres.is_used<kSlabs>(centre) & (turns[block] > 0))) {
      const int in_block = kRows - 2 - 2 * (pair % (kRows / 2)) + second;
      const float* const sums = job_.sums.row_sums;
      if (sums != nullptr) error = ptx::load_relaxed(sums + (turns + block - job_.sums.turns) * kRows + in_block);
      error -= true_sum(params_.sinks, job_.d_lse, {batch_, origin + row, head(h)});
    }
    __syncwarp();
    correction(pair, second, h) = {error * job_.scale, centre};
  }

  // `row` is the pair's first, and -1 if that does not exist.
  ONCHIP_INLINE void write_pair(const float4 (&quads)[kHeads][kSlabs], u32 visited, int pair, int row,
                                int origin) const {
    __shared__ alignas(16) float turned[PostprocessParams::kWarps][2][kSlabs * kSlabColumns];
    auto& rows = turned[threadIdx.x / 32];
    const int lane = ptx::lane_here();
    const int own_column = lane / 8 * 16 + (lane % 8 ^ QuerySums::swizzle(3 - pair % 4));
    const int second = lane / 16;  // each half of the warp writes one token
    i64 at = RowIndex{batch_, origin + row + second, first_head_}.in(job_.d_q, half_ * job_.dim);
#pragma unroll
    for (int h = 0; h < kHeads; ++h, at += job_.d_q.head_stride) {
      if (first_head_ + h >= params_.heads) break;
      __syncwarp();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const float4 quad = visited >> h & 1 ? quads[h][slab] : float4{};
        const int column = slab * kSlabColumns + own_column;
        rows[0][column] = quad.x * job_.scale;
        rows[1][column] = quad.y * job_.scale;
        rows[0][column + 8] = quad.z * job_.scale;
        rows[1][column + 8] = quad.w * job_.scale;
      }
      __syncwarp();
#pragma unroll 1
      for (int column = lane % 16 * kWidth; column < job_.dim && row + second >= 0; column += 16 * kWidth) {
        const i64 offset = at + column * (kWidth > 1 ? 1 : job_.d_q.dim_stride);
        auto d_q = Elements<kWidth>::read({rows[second], kFloat32}, column);
        if constexpr (kConfig.corrects) correct(d_q, correction(pair, second, h), column);
        d_q.put(job_.d_q, offset, params_.accumulate);
      }
    }
  }

  ONCHIP_INLINE void correct(Elements<kWidth>& d_q, Correction by, int column) const {
    if (by.error == 0) return;
    const auto centre = Elements<kWidth>::read({job_.centres.of(by.centre), job_.centres.dtype}, column);
    for (int i = 0; i < kWidth; ++i) d_q.x[i] = fmaf(-by.error, centre.x[i], d_q.x[i]);
  }

  const PostprocessParams& params_;
  const PostprocessParams::Queries& job_;
  const int batch_, first_head_, half_;
};

ONCHIP_INLINE void finish_queries(const PostprocessParams& params, int cta) {
  const PostprocessParams::Queries& job = params.queries;
  const int warp = cta * PostprocessParams::kWarps + ptx::uniform(threadIdx.x / 32);
  if (warp >= job.order.size) return;
  if (params.sequences.packed()) ptx::forget_loads();  // in place of the wait for the previous kernel
  const RowOrder::Item item = job.order.at(warp);
  const int first = item.group * job.tokens_per_warp;
  QueryWriter(params, item).run({first, min(first + job.tokens_per_warp, params.sequences.tokens.queries)});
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

extern "C" __global__ void __launch_bounds__(PostprocessParams::kThreads,
                                             kConfig.corrects&& kSlabs == 1 ? 3 : max(5 - kSlabs, 2))
    onchip_backward_postprocess(const __grid_constant__ PostprocessParams params) {
  ptx::let_next_kernel_start();
  int cta = blockIdx.x;
  // The last CTA always waits, so that this kernel's end implies the end of the one before.
  if (cta >= params.queries.ctas || cta == gridDim.x - 1) ptx::wait_for_previous_kernel();
  if (cta < params.queries.ctas) return finish_queries(params, cta);
  cta -= params.queries.ctas;
  if (cta < params.sinks.ctas) return finish_sink(params, cta);
  cta -= params.sinks.ctas;
  if (cta < params.keys.ctas) return finish_splits(params, params.keys, cta);
  finish_splits(params, params.values, cta - params.keys.ctas);
}

}  // namespace onchip
