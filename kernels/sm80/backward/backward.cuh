// The backward kernel on mma.sync. A persistent CTA keeps a tile of keys, and streams blocks of rows past it. Each step
// leaves P and dS in shared memory, so that each of its five products can be shared out in the shape that suits it.
#pragma once

#include "sm80/backward/keys.cuh"
#include "sm80/backward/loader.cuh"
#include "sm80/backward/queries.cuh"
#include "sm80/backward/scores.cuh"
#include "sm80/backward/steps.cuh"

namespace onchip::sm80 {

// Under `indices`, a rank is a token, and a track is a part of the list of a KV head.
ONCHIP_INLINE void describe_listed(KeyTile& tile, const BackwardWork& work, const WorkItem& item) {
  tile = {};
  tile.sequence = item.sequence;
  tile.token = item.rank;
  tile.kv_head = work.splits.floor(item.track);
  tile.first_head = tile.kv_head * work.tile_heads;
  tile.first_key = work.splits.remainder(item.track) * kKeys;
  tile.blocks = item.sequence.lengths.keys > 0 ? ceil_div(work.tile_heads, kRows) : 0;
}

ONCHIP_INLINE void describe(KeyTile& tile, const BackwardParams& params, const WorkItem& item) {
  if (kIndexed) return describe_listed(tile, params.work, item);
  kScore.mask ? ListedBackwardWork<kMaskFunction>{params.work, params.masks.lists}.describe(tile, item, kKeys)
              : params.work.describe(tile, item, kKeys);
  const KeyCentres& centres = params.centres;
  tile.centred = kConfig.centres_keys() && tile.blocks > 0 &&
                 centres.is_used<kConfig.slabs()>(centres.number(tile.sequence.index, tile.kv_head));
}

// When dQ leaves, in eighths of a part. Of the first part so many go during dV and dK. The last part goes in the next
// step, from the one eighth on during S, and from the other during dP where small scores leave it the registers.
inline constexpr bool kHasOnePart = QueryGradient::last_part() == 0;
inline constexpr int kEarly = !QueryGradient::starts_early() ? 0 : kHasOnePart ? 6 : 8;
inline constexpr int kFirstLate = kHasOnePart ? kEarly : 0;
inline constexpr int kFirstDuringDp = kRows * kKeys / kThreads <= 16 && kFirstLate == 0 ? 4 : 8;

ONCHIP_INLINE void run_tile(BackwardShared& shared, const BackwardParams& params, const KeyTile& tile) {
  const bool keeps_order = params.turns != nullptr && threadIdx.x == 0;
  BackwardLoader loader(shared, params, tile);
  QueryGradient d_q(shared, params, tile);
  KeyGradient<kConfig.head_dim> d_k;
  KeyGradient<kConfig.v_dim> d_v;
  if (tile.blocks > 0) loader.load_keys();
  const Steps steps(shared, params, tile);
  if (kIndexed && steps.count() == 0) return;
  if (steps.count() > 0) {
    loader.load_rows(steps[0], 0);
    loader.fetch_facts(steps[0]);
    bool has_max = loader.wait(steps[0], 0);
#pragma unroll 1
    for (int number = 0; number < steps.count(); ++number) {
      const int stage = number % kStages;
      const Step &step = steps[number], &next = steps[number + 1];
      steps.plan_ahead(number);
      if constexpr (kReloadsValues) loader.load_values();
      const Step& previous = steps[number - 1];
      const auto late = d_q.target(previous, d_q.last_part());
      const auto send = d_q.sending<kFirstLate, kFirstDuringDp>(late);
      const auto load_next = early([&] {
        if constexpr (kStages == 2) loader.load_rows(next, 1 - stage);
      });
      StepScores(shared, params, tile, step)
          .run(
              stage, has_max, [&](Progress at) { load_next(at), send(at); }, d_q.sending<kFirstDuringDp, 8>(late));
      if (keeps_order) d_q.wait_for_turn(step);
      __syncthreads();
      if (keeps_order && number > 0) d_q.announce(previous);
      if constexpr (kEarly > 0) d_q.compute_first(step);
      const auto soon = d_q.target(step, 0);
      d_v.add(shared, 0, shared.d_out[stage], d_q.sending<0, kEarly / 2>(soon));
      loader.fetch_facts(next);
      d_k.add(shared, kKeys, shared.q[stage], d_q.sending<kEarly / 2, kEarly>(soon));
      if constexpr (kStages == 1) {
        __syncthreads();
        loader.load_rows(next, 0);
      }
      kEarly > 0 ? d_q.compute_rest(step) : d_q.compute_first(step);
      has_max = loader.wait(next, kStages - 1 - stage);
    }
    const Step& last = steps[steps.count() - 1];
    d_q.sending<kFirstLate, 8>(d_q.target(last, d_q.last_part()))(Progress{});
    if (params.turns != nullptr) __syncthreads();
    if (keeps_order) d_q.announce(last);
  }
  const float v_factor = kScore.dropout ? params.dropout.kept_scale : 1;
  d_v.store(shared, tile, params.d_v, params.d_v_split_stride, v_factor, params.accumulate, shared.v);
  d_k.store(shared, tile, params.d_k, params.d_k_split_stride, params.scale, params.accumulate, shared.k);
}

// Tiles are drawn from a counter, so one that waits for an earlier tile never waits for a CTA that has yet to start.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    onchip_backward_sm80(const __grid_constant__ WithFunctions<BackwardParams> argument) {
  const BackwardParams& params = argument.params;
  extern __shared__ BackwardShared backward_shared[];
  BackwardShared& shared = backward_shared[0];
  shared.scheduler.init();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const auto draw = [&](int) { return static_cast<int>(atomicAdd(params.tickets, 1U)); };
  const auto describe_tile = [&](KeyTile& tile, const WorkItem& item) { describe(tile, params, item); };
#pragma unroll 1
  while (shared.scheduler.advance(params.work.grid, draw, describe_tile))
    run_tile(shared, params, shared.scheduler.tile());
}

}  // namespace onchip::sm80
