// Recomputes a block of dS, for the gradient of a bias or of a captured tensor. Q, K, dO and V stream through a ring a
// slab at a time, so head dims are run-time values. Each architecture brings that ring, and the products.
#pragma once

#include "common/bias_gradient_work.h"
#include "common/bias_tile.cuh"
#include "common/dropout.h"
#include "common/element.cuh"
#include "common/mask_bits.cuh"
#include "common/score_mod.cuh"

namespace onchip {

inline constexpr int kRows = kBiasGradientRows;
inline constexpr int kKeys = kBiasGradientKeys;
inline constexpr int kWarps = kRows / 16;

using Block = float[kKeys / 2];

struct BlockSite {
  Sequence sequence;
  int head, first_row, first_key;
  bool partial = false;
};

// Calls visit(at) if something in the block may be seen.
template <ScoreKind kScore, typename Params, typename Visit>
ONCHIP_INLINE void visit_if_seen(const Params& params, BlockSite at, Visit visit) {
  const Range rows{max(at.first_row, 0), at.first_row + kRows};
  const Range seen = params.visibility.keys_of_any(rows, at.sequence.lengths);
  const Range keys{max(at.first_key, seen.begin), min(at.first_key + kKeys, seen.end)};
  if (keys.size() == 0) return;
  if constexpr (kScore.mask) {
    const MaskContent content =
        mask_test<kScore.function.masks>(params, at.sequence).bounds({0, {at.head, at.head + 1}, rows, keys});
    if (!content.kept) return;
    at.partial = content.hidden;
  }
  visit(at);
}

// A warp has 16 rows of each block.
template <ScoreKind kScore, typename Params, typename Products>
class ScoreGradient {
 public:
  ONCHIP_INLINE ScoreGradient(const Params& params, const Products& products, int warp)
      : params_(params), products_(products), warp_(warp) {}

  ONCHIP_INLINE Products& products() { return products_; }

  ONCHIP_INLINE ScoreMod<kScore> score_mod(const BlockSite& at) const {
    return {ScoreInputs::of(params_), {at.sequence, at.head, own_row(at, 0), at.first_key + fragment::first_column()}};
  }

  // Calls take(i, p, d_p), whose product is dS. weigh(i, mod, product, p) may first change P, but it ends as 0 at a
  // hidden pair.
  template <typename Weigh, typename Take>
  ONCHIP_INLINE void run(const BlockSite& at, Weigh weigh, Take take) {
    RowSoftmax softmaxes[2];
    float delta[2];
    RowBits bits;
    const auto block =
        partial_block<kScore.function.masks>(params_, at.sequence, ListedBlock::kNoBits, at.head, 0, at.first_key);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowIndex row{at.sequence.q_origin, max(own_row(at, r), 0), at.head};
      softmaxes[r] = params_.softmaxes[row.in(params_.delta)];
      delta[r] = params_.delta.template as<const float>()[row.in(params_.delta)];
      if (kScore.mask && at.partial) bits.fetch(r, block, 0, row.token);
    }
    Block p, d_p;
    products_.multiply_queries(p, at);
    to_p(p, at, softmaxes, weigh);
    if (kScore.mask && at.partial) bits.hide(p, 0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = own_row(at, r);
      const Range keys = row >= 0 ? params_.visibility.keys_of(row, at.sequence.lengths) : Range{};
      fragment::keep_columns(p, r, {keys.begin - at.first_key, keys.end - at.first_key}, 0);
    }
    products_.pin(p);
    products_.multiply_gradients(d_p, at);
#pragma unroll
    for (int r = 0; r < 2 && kScore.dropout; ++r) drop(d_p, at, r);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) take(i, p[i], d_p[i] - delta[fragment::half(i)]);
  }

 private:
  ONCHIP_INLINE int own_row(const BlockSite& at, int half) const {
    return at.first_row + 16 * warp_ + ptx::lane_here() / 4 + 8 * half;
  }

  template <typename Weigh>
  ONCHIP_INLINE void to_p(Block& scores, const BlockSite& at, const RowSoftmax (&softmaxes)[2], Weigh weigh) {
    constexpr bool kBiased = kScore.bias != 0;
    const ScoreMod<kScore> mod = score_mod(at);
    const int lane = ptx::lane_here();
    if constexpr (kBiased) products_.wait_for_bias();
    float bias[8] = {};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (kBiased && i % 8 == 0) products_.bias().read(bias, 16 * warp_, 2 * i, lane);
      const float score = mod(scores[i], bias[i % 8], 8 * fragment::half(i), fragment::column(i)).value;
      const RowSoftmax& row = softmaxes[fragment::half(i)];
      // The test keeps out a NaN at a key that the bias hides.
      const float p = bias[i % 8] == kMinusInfinity ? 0 : ptx::exp2(fmaf(score - row.max, kLog2e, row.shift));
      scores[i] = weigh(i, mod, scores[i], p);
    }
    if constexpr (kBiased) products_.release_bias();
  }

  ONCHIP_INLINE void drop(Block& d_p, const BlockSite& at, int half) const {
    const DropoutParams& dropout = params_.dropout;
    const DropoutRow stream =
        dropout_row(dropout_head_key(dropout.current_seed(), at.sequence.index, at.head), own_row(at, half));
#pragma unroll
    for (int n = 0; n < kKeys / 4; ++n) {
      const int i = fragment::index(half, n);
      const int key = at.first_key + fragment::first_column() + fragment::column(i);
      d_p[i] *= dropout_keeps(stream, key, dropout.threshold) ? dropout.kept_scale : 0;
    }
  }

  const Params& params_;
  Products products_;
  const int warp_;
};

}  // namespace onchip
