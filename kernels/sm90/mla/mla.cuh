// The kernel for absorbed MLA. Each persistent CTA has a score warpgroup and two value warpgroups, which also load.
#pragma once

#include "sm90/mla/scores.cuh"
#include "sm90/mla/values.cuh"

namespace onchip {

// ptxas keeps wgmma's operands out of a thread's first 24 registers and its last 2. That leaves none for a loader
// warpgroup.
inline constexpr int kValueRegisters = 160, kScoreRegisters = 184;

ONCHIP_INLINE void prepare(MlaShared& shared, const MlaParams& params) {
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(8);
    shared.scored[threadIdx.x].init(4);
    shared.empty[threadIdx.x].init(8 * kCluster);
    ptx::publish_barriers();
  } else if (threadIdx.x == 32) {
    if constexpr (!kGathered) ptx::prefetch_map(params.latent_map);
    if constexpr (!kGathered && kHasRope) ptx::prefetch_map(params.rope_map);
  }
  __syncwarp();
  if constexpr (kCluster > 1) ptx::cluster_sync();  // no copy may reach a CTA whose barriers are not set up
}

extern "C" __global__ void __launch_bounds__(MlaConfig::kThreads, 1) __cluster_dims__(kCluster, 1, 1)
    onchip_mla(const __grid_constant__ MlaParams params) {
  extern __shared__ MlaShared mla_shared[];
  MlaShared& shared = mla_shared[0];
  prepare(shared, params);
  find_range(shared, params);
  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    ptx::grow_registers<kScoreRegisters>();
    ScoreGroup(shared, params).run();
  } else {
    ptx::shrink_registers<kValueRegisters>();
    ValueGroup(shared, params).run();
  }
}

}  // namespace onchip
