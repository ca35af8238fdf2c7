// The kernel for the gradient of a bias or a captured tensor on mma.sync. A float32 bias leaves room for only one slab
// of each operand.
#pragma once

#include "common/learned_gradient.cuh"
#include "sm80/backward/params.h"
#include "sm80/common/bias.cuh"

namespace onchip::sm80 {

inline constexpr BiasGradientConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kThreads = BiasGradientConfig::kThreads;

struct BiasGradientShared {
  Tile<kRows, kSlabColumns> rows;  // of Q or dO
  Tile<kKeys, kSlabColumns> keys;  // of K or V
  BiasTile<Tile, kConfig.score.bias, kRows, kKeys> bias;
};

static_assert(sizeof(BiasGradientShared) <= kConfig.shared_bytes());

// The whole CTA calls the two products, which leave no warp reading a slab.
struct SlabProducts {
  BiasGradientShared& shared;
  const BiasGradientParams& params;
  int warp;

  ONCHIP_INLINE void multiply_queries(Block& product, const BlockSite& at) const {
    __syncthreads();  // the previous tile may have left through the slabs
    if constexpr (kConfig.score.bias != 0) {
      load_bias<kThreads>(shared.bias, params.masks.bias, at.sequence.index, at.first_key, [&](int row) {
        return Row{at.first_row + row, at.head};
      });
    }
    multiply(product, at, params.q, params.k, params.head_dim);
  }

  ONCHIP_INLINE void multiply_gradients(Block& product, const BlockSite& at) const {
    multiply(product, at, params.d_out, params.v, params.v_dim);
  }

  static ONCHIP_INLINE void pin(Block&) {}
  ONCHIP_INLINE Staging& staging() const { return reinterpret_cast<Staging*>(&shared.rows)[warp]; }
  static ONCHIP_INLINE void wait_for_bias() {}
  ONCHIP_INLINE const auto& bias() const { return shared.bias; }
  static ONCHIP_INLINE void release_bias() {}

 private:
  template <typename To>
  static ONCHIP_INLINE void load(To& to, const View& view, int origin, int first, int head, Range columns) {
    const u16* const start = view.as<const u16>() + view.offset(origin, first, head) + columns.begin;
    to.template share_rows<kThreads>([&](auto piece) {
      to.template copy_pieces<false>(piece, {start + piece.row * view.token_stride, first + piece.row >= 0},
                                     {0, columns.size()});
    });
  }

  ONCHIP_INLINE void multiply(Block& product, const BlockSite& at, const View& left, const View& right, int dim) const {
    float sum[1][kKeys / 2] = {};
#pragma unroll 1
    for (int column = 0; column < dim; column += kSlabColumns) {
      load(shared.rows, left, at.sequence.q_origin, at.first_row, at.head, {column, dim});
      load(shared.keys, right, at.sequence.kv_origin, at.first_key, params.group_heads.floor(at.head), {column, dim});
      ptx::wait_for_copies();
      __syncthreads();
      multiply_add<kConfig.dtype, kSlabColumns / kUnit>(
          sum, shared.rows.factor<Side::kLeft, SumOver::kColumns>(kUnit * warp, 0),
          shared.keys.factor<Side::kRight, SumOver::kColumns>(0, 0));
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) product[i] = sum[0][i];
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    onchip_bias_gradient_sm80(const __grid_constant__ WithFunctions<BiasGradientParams> argument) {
  const BiasGradientParams& params = argument.params;
  extern __shared__ BiasGradientShared bias_gradient_shared[];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int warp = threadIdx.x / 32;
  const SlabProducts products{bias_gradient_shared[0], params, warp};
  GradientWarp<kConfig, BiasGradientParams, SlabProducts>(params, products, warp).run();
}

}  // namespace onchip::sm80
