// The backward kernel. Each persistent CTA has a scheduler, a loader and two sender warps, two consumer warpgroups
// and, unless those compute dQ in lockstep, a warpgroup for that.
#pragma once

#include "sm90/backward/consumer.cuh"
#include "sm90/backward/loader.cuh"
#include "sm90/backward/sender.cuh"

namespace onchip {

ONCHIP_INLINE void prepare(BackwardShared& shared, const BackwardParams& params) {
  if (threadIdx.x == 0) {
    shared.tiles.init();
    shared.k_pipeline.init(kConsumerWarps + (kForKeys ? kSenders : 0) + (kQueryWarpgroup ? 4 : 0));
    shared.v_pipeline.init(kConsumerWarps);
    shared.q_pipeline.init(kConsumerWarps, kGradientFirst ? 1 : 2);
    shared.d_out_pipeline.init(kConsumerWarps, kGradientFirst ? 2 : 1);
    shared.d_scores_pipeline.init(4, kConsumerWarps);
    for (auto& outbox : shared.outboxes) outbox.init();
    if constexpr (kBiased) shared.bias_pipeline.init(kConsumerWarps);
    shared.landed.init(1);
    if constexpr (kHalves > 1) shared.swap[0].init();
    ptx::publish_barriers();
    ptx::forget_loads();  // in place of the wait for the previous kernel
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(params.q);
    ptx::prefetch_map(params.k);
    ptx::prefetch_map(params.v);
    ptx::prefetch_map(params.d_out);
    if constexpr (kBiased) ptx::prefetch_map(params.masks.bias);
  } else if (threadIdx.x / 32 == 2) {
    if constexpr (kSumsRows) shared.row_sums[0].ones[ptx::lane()] = ptx::pack<kDtype>(1, 1);
    if constexpr (kRowTerms) shared.pickers[0].init();
    ptx::publish_shared_writes();
  }
  sync_halves<kHalves>();
}

ONCHIP_INLINE void produce(BackwardShared& shared, const BackwardParams& params) {
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp == 0) {
    const auto run = [&]<typename Work>(const Work& work) {
      schedule<true>(shared.tiles, CentredWork<Work>{work, params.centres}, params.tickets);
    };
    kMasked ? run(ListedBackwardWork<kMaskFunction>{params.work, params.masks.lists}) : run(params.work);
    // So that this kernel's end implies the end of the one before.
    if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
    return;
  }
  if (warp == 1) return BackwardLoader(shared, params).run();
  if constexpr (kForKeys) {
    if (ptx::elect_one()) send_query_gradients(shared, params, warp - 2);
  }
}

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    onchip_backward(const __grid_constant__ WithFunctions<BackwardParams> argument) {
  const BackwardParams& params = argument.params;
  extern __shared__ BackwardShared backward_shared[];
  BackwardShared& shared = backward_shared[0];
  prepare(shared, params);
  if (!params.runs_beside_previous) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because the next kernel has none
  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    ptx::shrink_registers<BackwardConfig::kProducerRegisters>();
    produce(shared, params);
  } else if (kQueryWarpgroup && warpgroup == 3) {
    ptx::shrink_registers<kConfig.query_registers()>();
    if constexpr (kQueryWarpgroup) QueryWarpgroup(shared, params).run();
  } else {
    ptx::grow_registers<kConfig.consumer_registers()>();
    // A product under a branch would be serialised, so a consumer without a share of dQ gets its own code.
    if constexpr (kLockstep && kSlabs == 1) {
      if (warpgroup == 1) return BackwardConsumer<false>(shared, params, 0).run();
    }
    BackwardConsumer<kLockstep>(shared, params, warpgroup - 1).run();
  }
}

}  // namespace onchip
