// The kernel for absorbed MLA, and for decoding many rows of an ordinary KV head. Each persistent CTA has a score
// warpgroup and two value warpgroups, which also load.
#pragma once

#include "sm90/mla/scores.cuh"
#include "sm90/mla/values.cuh"

namespace onchip {

inline constexpr int kValueRegisters = kConfig.value_registers(), kScoreRegisters = kConfig.score_registers();

ONCHIP_INLINE void prepare(MlaShared& shared, const MlaParams& params) {
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(8);
    shared.scored[threadIdx.x].init(4);
    shared.empty[threadIdx.x].init(8 * kCluster);
    ptx::publish_barriers();
  } else if (threadIdx.x == 32) {
    if constexpr (!kGathered) ptx::prefetch_map(params.v_map);
    if constexpr (!kGathered && kKeySlabs > 0) ptx::prefetch_map(params.k_map);
  }
  __syncwarp();
  if constexpr (kCluster > 1) ptx::cluster_sync();  // no copy may reach a CTA whose barriers are not set up
}

extern "C" __global__ void __maxnreg__((kScoreRegisters + 2 * kValueRegisters) / 3)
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
    if constexpr (!kVInK) ptx::wait_for_previous_kernel();  // which `follows_forward` has put off
  }
}

}  // namespace onchip
