// The gradient of a bias. It recomputes S and dP, so that one CTA can add up all that a broadcast sends to its part of
// the gradient, in registers and in a fixed order. Q, K, dO and V stream through a ring a slab at a time, so head dims
// are run-time values. Each architecture brings that ring, and the products.
#pragma once

#include "common/bias_gradient_work.h"
#include "common/bias_tile.cuh"
#include "common/dropout.h"
#include "common/element.cuh"
#include "common/mask_bits.cuh"
#include "common/score_mod.cuh"
#include "common/store.cuh"

namespace onchip {

inline constexpr int kRows = kBiasGradientRows;
inline constexpr int kKeys = kBiasGradientKeys;
inline constexpr int kWarps = kRows / 16;

using Place = BiasGradientWork::Place;
using Block = float[kKeys / 2];

// Calls visit(place) for the tile's blocks in which something may be seen.
template <bool kMasked, typename Params, typename Visit>
ONCHIP_INLINE void for_each_visit(const Params& params, int tile, Visit visit) {
  const BiasGradientWork& work = params.work;
#pragma unroll 1
  for (int number = work.place(tile, 0).split; number < work.visits; number += work.splits) {
    const Place at = work.place(tile, number);
    const Range rows{max(at.first_row, 0), at.first_row + kRows};
    const Range seen = params.visibility.keys_of_any(rows, work.lengths);
    const Range keys{max(at.first_key, seen.begin), min(at.first_key + kKeys, seen.end)};
    const PreparedMask& mask = params.masks.mask;
    if (keys.size() > 0 && (!kMasked || mask.content(mask.layout.plane(at.sequence, at.head), rows, keys).kept))
      visit(at);
  }
}

// A warp has 16 rows of each tile.
template <int kDtype, ScoreKind kScore, typename Params, typename Products>
class BiasGradientWarp {
 public:
  ONCHIP_INLINE BiasGradientWarp(const Params& params, const Products& products, int warp)
      : params_(params), products_(products), warp_(warp) {}

  ONCHIP_INLINE void run() {
    for (int tile = blockIdx.x; tile < params_.work.tiles; tile += gridDim.x) {
      Block sum = {};
      for_each_visit<kScore.mask>(params_, tile, [&](const Place& at) { add_block(sum, at); });
      store(sum, params_.work.place(tile, 0));
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  ONCHIP_INLINE int own_row(const Place& at, int half) const {
    return at.first_row + 16 * warp_ + ptx::lane_here() / 4 + 8 * half;
  }

  ONCHIP_INLINE void add_block(Block& sum, const Place& at) {
    RowSoftmax softmaxes[2];
    float delta[2];
    RowBits bits;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowIndex row{at.sequence, max(own_row(at, r), 0), at.head};
      softmaxes[r] = params_.softmaxes[row.in(params_.delta)];
      delta[r] = params_.delta.template as<const float>()[row.in(params_.delta)];
      const PreparedMask& mask = params_.masks.mask;
      if (kScore.mask) bits.fetch(r, mask, mask.layout.plane(at.sequence, at.head), row.token, at.first_key);
    }
    Block p, d_p;
    products_.multiply_queries(p, at);
    to_p(p, at, softmaxes);
    if (kScore.mask) bits.hide(p, 0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = own_row(at, r);
      const Range keys = row >= 0 ? params_.visibility.keys_of(row, params_.work.lengths) : Range{};
      fragment::keep_columns(p, r, {keys.begin - at.first_key, keys.end - at.first_key}, 0);
    }
    products_.pin(p);
    products_.multiply_gradients(d_p, at);
#pragma unroll
    for (int r = 0; r < 2 && kScore.dropout; ++r) drop(d_p, at, r);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (p[i] != 0) sum[i] = fmaf(p[i], d_p[i] - delta[fragment::half(i)], sum[i]);
    }
  }

  ONCHIP_INLINE void to_p(Block& scores, const Place& at, const RowSoftmax (&softmaxes)[2]) {
    const Sequence sequence{at.sequence, at.sequence, at.sequence, params_.work.lengths};
    const ScoreMod<kScore> mod(params_.score,
                               {sequence, at.head, own_row(at, 0), at.first_key + fragment::first_column()});
    const int lane = ptx::lane_here();
    const auto& biases = products_.wait_for_bias();
    float bias[8];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (i % 8 == 0) biases.read(bias, 16 * warp_, 2 * i, lane);
      const float score = mod(scores[i], bias[i % 8], 8 * fragment::half(i), fragment::column(i)).value;
      const RowSoftmax& row = softmaxes[fragment::half(i)];
      // The test keeps out a NaN at a key that the bias hides.
      scores[i] = bias[i % 8] == kMinusInfinity ? 0 : ptx::exp2(fmaf(score - row.max, kLog2e, row.shift));
    }
    products_.release_bias();
  }

  ONCHIP_INLINE void drop(Block& d_p, const Place& at, int half) const {
    const DropoutParams& dropout = params_.dropout;
    const DropoutRow stream =
        dropout_row(dropout_head_key(dropout.current_seed(), at.sequence, at.head), own_row(at, half));
#pragma unroll
    for (int n = 0; n < kKeys / 4; ++n) {
      const int i = fragment::index(half, n);
      const int key = at.first_key + fragment::first_column() + fragment::column(i);
      d_p[i] *= dropout_keeps(stream, key, dropout.threshold) ? dropout.kept_scale : 0;
    }
  }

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

  ONCHIP_INLINE void store(Block& sum, const Place& at) const {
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
      return store_rows<kDtype, kKeys, true>(sum, {1, 1}, to, params_.accumulate, products_.staging(), locate);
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
  Products products_;
  const int warp_;
};

}  // namespace onchip
