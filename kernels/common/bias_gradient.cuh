// The gradient of a bias. One CTA adds up all that a broadcast sends to its part of the gradient, in registers and in a
// fixed order.
#pragma once

#include "common/score_gradient.cuh"
#include "common/store.cuh"

namespace onchip {

// A warp has 16 rows of each tile.
template <int kDtype, ScoreKind kScore, typename Params, typename Products>
class BiasGradientWarp {
 public:
  using Place = BiasGradientWork::Place;

  ONCHIP_INLINE BiasGradientWarp(const Params& params, const Products& products, int warp)
      : params_(params), scores_(params, products, warp), warp_(warp) {}

  // Calls visit(at) for the blocks of the CTA's tiles, and finish(place) after each tile.
  template <typename Visit, typename Finish>
  static ONCHIP_INLINE void walk(const Params& params, Visit visit, Finish finish) {
    const BiasGradientWork& work = params.work;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
#pragma unroll 1
      for (int number = work.place(tile, 0).split; number < work.visits; number += work.splits) {
        const Place at = work.place(tile, number);
        const Sequence sequence{at.sequence, at.sequence, at.sequence, work.lengths};
        visit_if_seen<kScore>(params, {sequence, at.head, at.first_row, at.first_key}, visit);
      }
      finish(work.place(tile, 0));
    }
  }

  ONCHIP_INLINE void run() {
    Block sum = {};
    const auto add_block = [&](const BlockSite& at) {
      scores_.run(
          at, [](int, const auto&, float, float p) { return p; },
          [&](int i, float p, float d_p) { sum[i] = p != 0 ? fmaf(p, d_p, sum[i]) : sum[i]; });
    };
    walk(params_, add_block, [&](const Place& at) {
      store(sum, at);
#pragma unroll
      for (float& x : sum) x = 0;
      __syncwarp();  // or the compiler takes the whole loop for divergent
    });
  }

 private:
  // Leaves the sums in the warp's last row, or last column. Those exist in every block.
  static ONCHIP_INLINE void sum_rows(Block& sum) {
#pragma unroll
    for (int n = 0; n < kKeys / 4; ++n) {
      float& last = sum[fragment::index(1, n)];
      last += sum[fragment::index(0, n)];
#pragma unroll
      for (int mask = 4; mask < 32; mask *= 2) last += __shfl_xor_sync(ptx::kAllLanes, last, mask);
    }
  }

  static ONCHIP_INLINE void sum_keys(Block& sum) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float& last = sum[fragment::index(r, kKeys / 4 - 1)];
#pragma unroll
      for (int n = 0; n < kKeys / 4 - 1; ++n) last += sum[fragment::index(r, n)];
      last = fragment::quad_sum(last);
    }
  }

  ONCHIP_INLINE void store(Block& sum, const Place& at) {
    const BiasGradientWork& work = params_.work;
    const View& to = params_.result;
    if (work.sums_rows) sum_rows(sum);
    if (work.sums_keys) sum_keys(sum);
    const int first_row = at.first_row + 16 * warp_;
    const int first_own_row = work.sums_rows ? 15 : -first_row;
    const int first_own_column = work.sums_keys ? kKeys - 1 : -at.first_key;
    const int part = at.split * work.parts_in_split() + (work.sums_rows ? warp_ : 0);
    // Summed sides have stride 0.
    const i64 corner =
        to.offset(at.sequence, first_row, at.head) + at.first_key * to.dim_stride + part * params_.part_stride;
    const int bytes = to.dtype == kFloat32 ? 4 : 2;
    const auto locate = [&](int row) {
      return RowPlace{to.as<char>() + (corner + row * to.token_stride) * bytes, row >= first_own_row};
    };
    if (params_.aligned && first_own_column <= 0) {
      return store_rows<kDtype, kKeys, true>(sum, {1, 1}, to, params_.accumulate, scores_.products().staging(), locate);
    }
    const int lane = ptx::lane_here();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowPlace row = locate(lane / 4 + 8 * r);
#pragma unroll
      for (int n = 0; n < kKeys / 4; ++n) {
        const int i = fragment::index(r, n);
        const int column = lane % 4 * 2 + fragment::column(i);
        if (!row.exists || column < first_own_column) continue;
        char* const address = row.start + column * (to.dim_stride * bytes);
        bytes == 4 ? ptx::put_floats(address, params_.accumulate, sum[i])
                   : ptx::store_half(address, ptx::pack<kDtype>(sum[i], 0));
      }
    }
  }

  const Params& params_;
  ScoreGradient<kScore, Params, Products> scores_;
  const int warp_;
};

}  // namespace onchip
