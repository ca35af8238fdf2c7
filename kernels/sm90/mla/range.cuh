// Finds a worker's stream-K range (see work.h). Every CTA adds up the batch's lengths for itself.
#pragma once

#include "sm90/mla/keys.cuh"

namespace onchip {

// A warp calls this, for each part in turn. With a single lane, ptxas would keep the loop around it out of the uniform
// registers, and spill.
ONCHIP_INLINE void describe_part(MlaShared& shared, const MlaWork& work, int number) {
  MlaRange range = shared.range;
  LoadedPart part;
  work.take(range, part);
  const int first = part.rows.begin + work.worker_ctas.remainder(blockIdx.x) * kMlaRows;
  part.own_rows = {first, min(first + kMlaRows, part.rows.end)};
  part.seen = work.visibility.keys_of_all(work.tokens_of(part.rows), part.sequence.lengths);
  part.spoilt = range.sequence < work.sequences.count && !work.sequences.is_sound(part.sequence.index);
  __syncwarp();
  shared.range = range;
  shared.part(number) = part;
}

// Lies in the stages, which are still free.
struct RangeScratch {
  static constexpr int kWarps = MlaConfig::kThreads / 32;
  static constexpr int kMostSequences = 4096;

  MlaTally of_warp[kWarps];
  MlaPartList lists[2];
  int q_starts[kMostSequences + 1], kv_starts[kMostSequences + 1];
};

static_assert(sizeof(RangeScratch) <= sizeof(MlaShared::stages));

// Also describes the first part.
ONCHIP_INLINE void lay_out_range(MlaShared& shared, RangeScratch& scratch, const MlaWork& work) {
  const int warp = ptx::uniform(threadIdx.x / 32), each = ceil_div<u32>(work.pieces(), MlaConfig::kThreads);
  const int first = threadIdx.x * each, end = min(first + each, work.pieces());
  MlaTally own;
#pragma unroll 1
  for (int i = first; i < end; ++i) own = own + work.tally(work.at(i));
  __syncwarp();

  const auto add = [](i64 a, i64 b) { return a + b; };
  const MlaTally so_far{ptx::inclusive_scan(own.units, add), ptx::inclusive_scan(own.cost, add),
                        __reduce_max_sync(ptx::kAllLanes, own.longest)};
  if (ptx::lane() == 31) scratch.of_warp[warp] = so_far;
  if (threadIdx.x == MlaConfig::kThreads - 1) shared.range = {};
  __syncthreads();
  if (own.units > 0) {
    MlaTally before{so_far.units - own.units, so_far.cost - own.cost}, all;
#pragma unroll 1
    for (int other = 0; other * 32 * each < work.pieces(); ++other) {
      if (other == warp) before = before + all;
      all = all + scratch.of_warp[other];
    }
    const MlaLayout layout = work.layout(all);
#pragma unroll 1
    for (int i = first; i < end; ++i) {
      const MlaTally tally = each == 1 ? own : work.tally(work.at(i));
      work.claim(shared.range, work.worker_ctas.floor(blockIdx.x), layout, i, before, tally);
      before = before + tally;
    }
  }
  __syncthreads();
  if (warp == 0) {
    for (int i = 0; i < 2; ++i) scratch.lists[i] = MlaWork::cut_list(shared.range, i == 1);
    shared.part_count = static_cast<int>(shared.range.end - shared.range.begin);
    if (shared.range.end > shared.range.begin) describe_part(shared, work, 0);
  }
  __syncthreads();
}

// Returns whether this thread's share of the copy was out of date.
ONCHIP_INLINE bool refresh(int* copy, const int* from, i64 stride, int count) {
  bool changed = false;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += MlaConfig::kThreads) {
    const int value = from[i * stride];
    changed |= value != copy[i];
    copy[i] = value;
  }
  return changed;
}

// The whole CTA calls this.
//
// Under PDL the range is laid out while the previous kernel finishes. That may still change the lengths and offsets, so
// the layout is made from a copy of them, and made again only if the copy turns out stale.
ONCHIP_INLINE void find_range(MlaShared& shared, const MlaParams& params) {
  RangeScratch& scratch = reinterpret_cast<RangeScratch&>(shared.stages);
  const Sequences& given = params.work.sequences;
  const bool copies = given.count <= RangeScratch::kMostSequences;
  const int offsets = copies && given.packed() ? given.count + 1 : 0;
  MlaWork work = params.work;
  if (copies) {
    work.sequences.q_starts = scratch.q_starts, work.sequences.kv_starts = scratch.kv_starts;
    work.sequences.q_starts_stride = work.sequences.kv_starts_stride = 1;
  }
#pragma unroll 1
  for (int pass = copies && !params.follows_forward ? 0 : 1, first = pass; pass < 2; ++pass) {
    if (pass == 1) {
      if (!params.follows_forward) ptx::wait_for_previous_kernel();
      ptx::forget_loads();
    }
    const bool changed = refresh(scratch.kv_starts, given.kv_starts, given.kv_starts_stride,
                                 copies && given.is_paged ? given.count : offsets) |
                         refresh(scratch.q_starts, given.q_starts, given.q_starts_stride, offsets);
    if (__syncthreads_or(changed) || pass == first) {
      lay_out_range(shared, scratch, work);
      if (pass == 0 && shared.part_count > 0) prefetch_first_keys(params, shared.part(0));
      __syncwarp();
    }
  }
  const MlaPartList list = scratch.lists[threadIdx.x % 2];
  __syncthreads();                            // before Q overwrites the scratch
  if (ptx::uniform(threadIdx.x / 32) == 0) {  // the combine kernel reads the lists as soon as it starts
    if (threadIdx.x < 2 && params.partials.lists != nullptr && work.worker_ctas.remainder(blockIdx.x) == 0) {
      params.partials.lists[2 * work.worker_ctas.floor(blockIdx.x) + threadIdx.x] = list;
      __threadfence();
    }
    __syncwarp();
    ptx::let_next_kernel_start();
  }
}

}  // namespace onchip
