// The element-wise part of a backward step. Products are transposed here: a thread holds two keys and many queries.
#pragma once

#include "common/score.cuh"
#include "sm90/backward_shared.cuh"

namespace onchip {

using Scores = float[kRows / 2];
using PackedScores = u32[kRows / 4];

// One consumer warp's 16 keys against a block of rows.
struct StepScores {
  // These variants leave something other than P in the scores, and must round P on the way.
  static constexpr bool kPacksAtOnce = kConfig.score.softcap || kConfig.score.dropout;

  const BackwardParams& params;
  const BackwardTile& tile;
  const RowFacts& facts;
  int first_row;
  int key_in_tile;

  ONCHIP_INLINE int own_key(int half) const { return tile.first_key + key_in_tile + fragment::row_in_warp(half); }

  // Turns products into P, times the slope of the softcap, and negated where dropout strikes.
  ONCHIP_INLINE void to_weights(Scores& scores, PackedScores& weights, bool masked) const {
    u32 visible[2][kWords];
    if constexpr (kPacksAtOnce) find_visible(visible, masked);
    constexpr bool kMaskFirst = (kConfig.tiling.order & 16) != 0;
    if (kMaskFirst && masked) {
#pragma unroll
      for (int r = 0; r < 2; ++r) fragment::keep_columns(scores, r, visible_rows(r), ptx::minus_infinity());
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 2) {
      const int r = fragment::half(i);
      const int row = fragment::first_column() + fragment::column(i);
      const float2 lse = *reinterpret_cast<const float2*>(facts.lse + row);
      float kept[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float shaped = shaped_score<kConfig.score.softcap, kConfig.score.odd_scale>(scores[i + j], params.score);
        float score = shaped;
        if constexpr (kConfig.score.alibi) {
          const float distance = tile.sequence.lengths.position(first_row) + fragment::first_column() - own_key(r);
          score = with_alibi(score, facts.slope, distance + (fragment::column(i) + j));
        }
        float weight = ptx::exp2(fmaf(score, params.score.gain, -(j == 0 ? lse.x : lse.y)));
        if constexpr (kPacksAtOnce) {
          if (!fragment::has_bit(visible[r], i / 4 * 2 + j)) weight = 0;
          const bool keeps = !kConfig.score.dropout || dropout_keeps(facts.dropout[kConfig.score.dropout ? row + j : 0], own_key(r), params.dropout.threshold);
          kept[j] = keeps ? weight : 0;
          if constexpr (kConfig.score.softcap) weight *= softcap_slope(shaped);
          if (!keeps) weight = -weight;
        }
        scores[i + j] = weight;
      }
      if constexpr (kPacksAtOnce) weights[i / 2] = ptx::pack<kDtype>(kept[0], kept[1]);
    }
    if (!kPacksAtOnce && !kMaskFirst && masked) {
#pragma unroll
      for (int r = 0; r < 2; ++r) fragment::keep_columns(scores, r, visible_rows(r), 0.F);
    }
  }

  ONCHIP_INLINE void pack_weights(PackedScores& weights, const Scores& scores) const {
    if constexpr (!kPacksAtOnce) fragment::pack<kDtype>(weights, scores);
  }

  // dS = P (dP - delta), short of the scale, which goes on dK and dQ instead.
  ONCHIP_INLINE void to_gradients(PackedScores& d_scores, const Scores& weights, const Scores& d_weights) const {
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 2) {
      const float2 delta = *reinterpret_cast<const float2*>(facts.delta + fragment::first_column() + fragment::column(i));
      d_scores[i / 2] = ptx::pack<kDtype>(gradient(weights[i], d_weights[i], delta.x), gradient(weights[i + 1], d_weights[i + 1], delta.y));
    }
  }

 private:
  static constexpr int kWords = ceil_div(kRows / 4, 32);

  ONCHIP_INLINE float gradient(float weight, float d_weight, float delta) const {
    if constexpr (!kConfig.score.dropout) return weight * (d_weight - delta);
    return weight * (weight > 0 ? fmaf(d_weight, params.dropout.kept_scale, -delta) : delta);
  }

  // Within the block.
  ONCHIP_INLINE Range visible_rows(int half) const {
    Visibility visibility = params.work.visibility;
    if constexpr (!kConfig.chunked) visibility.chunk = 0;
    const int key = own_key(half);
    const Range rows = visibility.rows_of(key, tile.sequence.lengths);
    return {rows.begin - first_row, key < 0 ? 0 : rows.end - first_row};
  }

  ONCHIP_INLINE void find_visible(u32 (&visible)[2][kWords], bool masked) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) fragment::column_bits(visible[r], masked ? visible_rows(r) : Range{0, kRows});
  }
};

}  // namespace onchip
