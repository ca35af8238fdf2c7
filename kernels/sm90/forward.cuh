// The forward kernel: persistent blocks of one producer warpgroup and two or three consumer warpgroups.
#pragma once

#include "sm90/forward_consumer.cuh"
#include "sm90/forward_producer.cuh"

namespace onchip {

ONCHIP_INLINE void prepare(ForwardShared& shared, const ForwardParams& params) {
  if (threadIdx.x == 0) {
    shared.tiles.init();
    shared.q_pipeline.init(4 * kGroups);
    shared.k_pipeline.init(4 * kGroups);
    shared.v_pipeline.init(4 * kGroups);
    ptx::publish_barriers();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(params.q);
    ptx::prefetch_map(params.k);
    ptx::prefetch_map(params.v);
  }
  if (const int row = threadIdx.x - 64; row >= 0 && row < kRows) {
    const Row step = params.work.row_from_first(row);
    shared.row_offsets[row] = {params.out.offset(0, step.token, step.head) * out_bytes(params),
                               params.lse.offset(0, step.token, step.head) * 4};
  }
  // Rows that no token fills are never stored, but leftovers there would steer the warp's votes.
  for (auto& q : shared.q) q.clear_from_row(params.work.tile_tokens() * params.work.packed_heads);
  ptx::publish_shared_writes();
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kConfig.tiling.threads(), 1)
    onchip_forward(const __grid_constant__ ForwardParams params) {
  extern __shared__ ForwardShared forward_shared[];
  ForwardShared& shared = forward_shared[0];
  prepare(shared, params);
  ptx::let_next_kernel_start();
  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    ptx::shrink_registers<kGroups == 3 ? 32 : 40>();
    produce(shared, params);
  } else {
    ptx::grow_registers<kGroups == 3 ? 160 : 232>();
    ptx::wait_for_previous_kernel();
    ForwardConsumer(shared, params, warpgroup - 1).run();
  }
}

}  // namespace onchip
