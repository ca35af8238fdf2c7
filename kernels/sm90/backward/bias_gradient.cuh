// Hopper's kernel for the gradient of a bias or a captured tensor: one thread loads by TMA, and two warpgroups
// multiply.
#pragma once

#include "common/learned_gradient.cuh"
#include "sm90/backward/bias_gradient_params.h"
#include "sm90/common/pipeline.cuh"
#include "sm90/common/shared_tile.cuh"

namespace onchip {

inline constexpr BiasGradientConfig kConfig = ONCHIP_CONFIG;
inline constexpr ScoreKind kScore = kConfig.score;
inline constexpr int kStages = 4;
inline constexpr int kBiasStages = 2 / max(bias_width(kScore.bias), 1);

struct BiasGradientShared {
  SharedTile<kRows, kSlabColumns> rows[kStages];  // of Q or dO
  SharedTile<kKeys, kSlabColumns> keys[kStages];  // of K or V
  BiasTile<SharedTile, kScore.bias, kRows, kKeys> bias[kBiasStages];
  Staging staging[kWarps];
  Pipeline<kStages> slab_pipeline;
  Pipeline<kBiasStages> bias_pipeline;
};

static_assert(sizeof(BiasGradientShared) <= kConfig.shared_bytes());

class RingProducts {
 public:
  ONCHIP_INLINE RingProducts(BiasGradientShared& shared, const BiasGradientParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp) {}

  ONCHIP_INLINE void multiply_queries(Block& product, const BlockSite&) { multiply_slabs(product, params_.slabs); }
  ONCHIP_INLINE void multiply_gradients(Block& product, const BlockSite&) { multiply_slabs(product, params_.v_slabs); }
  static ONCHIP_INLINE void pin(Block& block) { ptx::pin(block); }
  ONCHIP_INLINE Staging& staging() const { return shared_.staging[warp_]; }

  ONCHIP_INLINE void wait_for_bias() const { shared_.bias_pipeline.wait(bias_at_); }
  ONCHIP_INLINE const auto& bias() const { return shared_.bias[bias_at_.stage()]; }

  ONCHIP_INLINE void release_bias() {
    shared_.bias_pipeline.release(bias_at_);
    bias_at_.advance();
  }

 private:
  // The other warpgroup fills the gaps between slabs.
  ONCHIP_INLINE void multiply_slabs(Block& product, int slabs) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) product[i] = 0;
    ptx::pin(product);
    int slab = 0;
#pragma unroll 1
    do {
      shared_.slab_pipeline.wait(slab_at_);
      ptx::wgmma_fence();
      multiply_by_transpose<kConfig.dtype, kSlabColumns, 0>(
          product, nullptr, shared_.rows[slab_at_.stage()].operand<1>().from_row(warp_ / 4 * kWarpgroupRows),
          shared_.keys[slab_at_.stage()].operand<1>(), true);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(product);
      shared_.slab_pipeline.release(slab_at_);
      slab_at_.advance();
    } while (++slab < slabs);
  }

  BiasGradientShared& shared_;
  const BiasGradientParams& params_;
  const int warp_;
  Cursor<kStages> slab_at_;
  Cursor<kBiasStages> bias_at_;
};

using Warp = GradientWarp<kConfig, BiasGradientParams, RingProducts>;

ONCHIP_INLINE void load_visits(BiasGradientShared& shared, const BiasGradientParams& params) {
  constexpr ptx::Eviction kNormal = ptx::Eviction::kNormal;
  Cursor<kStages> slab_at;
  Cursor<kBiasStages> bias_at;
  const auto load_block = [&](const BlockSite& at) {
    const Sequences& all = params.sequences;
    ptx::Corner row{0, at.head, at.first_row, at.sequence.q_origin};
    ptx::Corner key = key_corner(kConfig.load.present() && all.packed(), all, params.visibility, at.sequence,
                                 params.group_heads.floor(at.head), at.first_key);
    const auto load_slabs = [&](const TensorMap& rows, const TensorMap& keys, int slabs) {
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab, slab_at.advance()) {
        ptx::Barrier& full = shared.slab_pipeline.acquire(slab_at);
        row.column = key.column = slab * kSlabColumns;
        shared.rows[slab_at.stage()].load(rows, row, full, kNormal);
        shared.keys[slab_at.stage()].load(keys, key, full, kNormal);
      }
    };
    load_slabs(params.q, params.k, params.slabs);
    if constexpr (kScore.bias != 0) {
      row.column = params.masks.bias_columns.of(at.first_key);
      shared.bias[bias_at.stage()].load(params.masks.bias, row, shared.bias_pipeline.acquire_after_loads(bias_at),
                                        kNormal);
      bias_at.advance();
    }
    load_slabs(params.d_out, params.v, params.v_slabs);
  };
  Warp::walk(params, load_block, [](const auto&) {});
}

extern "C" __global__ void __launch_bounds__(kBiasGradientThreads, 1)
    onchip_bias_gradient(const __grid_constant__ WithFunctions<BiasGradientParams> argument) {
  const BiasGradientParams& params = argument.params;
  extern __shared__ BiasGradientShared bias_gradient_shared[];
  BiasGradientShared& shared = bias_gradient_shared[0];
  if (threadIdx.x == 0) {
    shared.slab_pipeline.init(kWarps, 2);  // a slab of rows and one of keys
    shared.bias_pipeline.init(kWarps);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (ptx::uniform(threadIdx.x / kWarpgroupThreads) == 0) {
    ptx::shrink_registers<40>();
    if (threadIdx.x == 0) load_visits(shared, params);
  } else {
    ptx::grow_registers<232>();
    const int warp = ptx::uniform(threadIdx.x / 32 - 4);
    Warp(params, {shared, params, warp}, warp).run();
  }
}

}  // namespace onchip
