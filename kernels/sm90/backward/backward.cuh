// The backward kernel. Each persistent CTA has a scheduler, a loader and two sender warps, and two consumer warpgroups.
#pragma once

#include "sm90/backward/consumer.cuh"
#include "sm90/backward/loader.cuh"
#include "sm90/backward/sender.cuh"

namespace onchip {

ONCHIP_INLINE void prepare(BackwardShared& shared, const BackwardParams& params) {
  if (threadIdx.x == 0) {
    shared.tiles.init();
    shared.k_pipeline.init(kConsumerWarps + (kForKeys ? kSenders : 0));
    shared.v_pipeline.init(kConsumerWarps);
    shared.q_pipeline.init(kConsumerWarps, kGradientFirst ? 1 : 2);
    shared.d_out_pipeline.init(kConsumerWarps, kGradientFirst ? 2 : 1);
    for (auto& barrier : shared.d_scores_written) barrier.init(kConsumerWarps);
    for (auto& barrier : shared.d_scores_read) barrier.init(kSummingWarps);
    for (auto& outbox : shared.outboxes) {
      outbox.ready.init(1);
      outbox.written.init(kSummingWarps);
    }
    if constexpr (kBiased) shared.bias_pipeline.init(kConsumerWarps);
    shared.landed.init(1);
    ptx::publish_barriers();
    ptx::forget_loads();  // in place of the wait for the previous kernel
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(params.q);
    ptx::prefetch_map(params.k);
    ptx::prefetch_map(params.v);
    ptx::prefetch_map(params.d_out);
    if constexpr (kBiased) ptx::prefetch_map(params.masks.bias);
  }
  __syncthreads();
}

ONCHIP_INLINE void produce(BackwardShared& shared, const BackwardParams& params) {
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp == 0) {
    kMasked ? schedule<true>(shared.tiles, ListedBackwardWork{params.work, params.masks.lists}, params.tickets)
            : schedule<true>(shared.tiles, params.work, params.tickets);
    // So that this kernel's end implies the end of the one before.
    if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
    return;
  }
  if (warp == 1) return BackwardLoader(shared, params).run();
  if constexpr (kForKeys) {
    if (ptx::elect_one()) send_query_gradients(shared, params, warp - 2);
  }
}

extern "C" __global__ void __launch_bounds__(kBackwardThreads, 1)
    onchip_backward(const __grid_constant__ BackwardParams params) {
  extern __shared__ BackwardShared backward_shared[];
  BackwardShared& shared = backward_shared[0];
  prepare(shared, params);
  if (!params.runs_beside_previous) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because the next kernel has none
  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    ptx::shrink_registers<40>();
    produce(shared, params);
  } else {
    ptx::grow_registers<kBackwardConsumerRegisters>();
    // A product under a branch would be serialised, so warpgroups with different shares of dQ get their own code.
    constexpr int kFirst = QueryGradients::slabs_of(0), kSecond = QueryGradients::slabs_of(1);
    if constexpr (kForKeys && kFirst != kSecond) {
      if (warpgroup == 1) return BackwardConsumer<kFirst>(shared, params, 0).run();
    }
    BackwardConsumer<kSecond>(shared, params, warpgroup - 1).run();
  }
}

}  // namespace onchip
