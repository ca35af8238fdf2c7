// The forward kernel. Each persistent CTA has one producer warpgroup and two or three consumer warpgroups.
// The file that includes this one defines ForwardConsumer first.
#pragma once

#include "sm90/forward/producer.cuh"
#include "sm90/forward/widen.cuh"

namespace onchip {

ONCHIP_INLINE void prepare(ForwardShared& shared, const ForwardParams& params) {
  if (threadIdx.x == 0) {
    shared.tiles.init();
    shared.q_pipeline.init(4 * kGroups);
    shared.k_pipeline.init(4 * kGroups, kConfig.source.gathered() ? 4 : 1);
    shared.v_pipeline.init(4 * kGroups, kConfig.source.gathered() ? 4 : 1);
    if constexpr (kBiased) shared.bias_pipeline.init(4 * kGroups);
    if constexpr (kScreened) shared.landed[0].init(1), shared.landed[1].init(1);
    if constexpr (kBits.type == kInt8)
      shared.product_origins[0] = {kProductOrigin, kProductOrigin, kProductOrigin, kProductOrigin};
    if constexpr (kHalves > 1) shared.swap[0].init();
    ptx::publish_barriers();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(params.q);
    if constexpr (!kConfig.source.gathered()) ptx::prefetch_map(params.k);
    if constexpr (!kConfig.source.gathered() && !kEightBits) ptx::prefetch_map(params.v);
    if constexpr (kBiased) ptx::prefetch_map(params.masks.bias);
  }
  if (const int row = threadIdx.x - 64; row >= 0 && row < kRows) {
    const Row step = params.work.row_from_first(row);
    shared.row_offsets[row] = {params.out.offset(0, step.token, step.head) * out_bytes(params),
                               params.lse.offset(0, step.token, step.head) * 4};
  }
  // Rows that no token fills are never stored, but garbage in them would steer the warp's votes.
  const int filled = params.work.tile_tokens() * params.work.gqa_heads;
  for (auto& q : shared.q) q.clear_from_row(filled);
  for (int stage = 0; kBiased && stage < kBiasStages; ++stage) shared.bias[stage].clear_from_row(filled);
  [](auto& stages) {
    if constexpr (kEightBits) {
      for (auto& values : stages) values.write_ones();
    }
  }(shared.v);
  ptx::publish_shared_writes();
  sync_halves<kHalves>();
}

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    onchip_forward(const __grid_constant__ WithFunctions<ForwardParams> argument) {
  const ForwardParams& params = argument.params;
  extern __shared__ ForwardShared forward_shared[];
  ForwardShared& shared = forward_shared[0];
  prepare(shared, params);
  // The scheduler reads lengths at once; and the decode kernel, which may follow, relies on this wait for its own.
  if constexpr (kConfig.source.paged()) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    ptx::shrink_registers<kConfig.threads() == 512 ? 32 : 40>();
    produce(shared, params);
  } else if (kConfig.source.gathered() && warpgroup == 1) {
    ptx::shrink_registers<64>();
    using Loader = Either<kConfig.source.eight_bit_cache(), Widener, Gatherer>::Type;
    if constexpr (kConfig.source.gathered()) Loader(shared, params).run(shared.k, shared.v);
  } else {
    ptx::grow_registers<kConfig.consumer_registers()>();
    ptx::wait_for_previous_kernel();
    ForwardConsumer(shared, params, warpgroup - kConfig.producers()).run();
  }
}

}  // namespace onchip
