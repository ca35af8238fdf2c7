// What depends on which token and head a row of a forward tile is: scores, masks and dropout.
#pragma once

#include "common/dropout.h"
#include "common/forward_work.h"
#include "common/fragment.cuh"
#include "common/mask_bits.cuh"
#include "common/score_mod.cuh"

namespace onchip {

// 16 rows of a tile, of which a warp holds the fragments.
template <typename Params, ScoreKind kScore, bool kChunked, int kKeys>
struct ForwardRows {
  static constexpr ScoreKind kKind = kScore;

  const Params& params;
  const ForwardTile& tile;
  int first;

  ONCHIP_INLINE Row row(int in_warp) const {
    const Row step = params.work.row_from_first(first + in_warp);
    return {tile.first_token + step.token, tile.first_head + step.head};
  }

  ONCHIP_INLINE Row own_row(int half) const { return row(fragment::row_in_warp(half)); }
  // See ptx::lane_here().
  ONCHIP_INLINE Row own_row_here(int half) const { return row(ptx::lane_here() / 4 + 8 * half); }

  ONCHIP_INLINE HeadTerms head_terms(int half) const {
    return ScoreMod<kScore>::read(ScoreInputs::of(params), tile.sequence.index, own_row(half).head);
  }

  ONCHIP_INLINE ScoreMod<kScore> score_mod(int half, int first_key, HeadTerms terms) const {
    const Row own = own_row(half);
    return {ScoreInputs::of(params), {tile.sequence, own.head, own.token, first_key + fragment::first_column()}, terms};
  }

  // See PartialBlock.
  template <bool kStored>
  ONCHIP_INLINE void fetch_bits(RowBits& bits, ListedBlock listed) const {
    const auto block = partial_block<kScore.function.masks>(params, tile.sequence, listed.bits_at, tile.first_head,
                                                            tile.first_token, listed.id());
    // Few calls run the function here, so one copy of it is enough.
#pragma unroll(kScore.function.masks && !kStored ? 1 : 2)
    for (int r = 0; r < 2; ++r) {
      const Row step = params.work.row_from_first(first + ptx::lane_here() / 4 + 8 * r);
      bits.fetch<kStored>(r, block, step.head, step.token);
    }
  }

  ONCHIP_INLINE Range keys_of(int token) const {
    Visibility visibility = params.work.visibility;
    if constexpr (!kChunked) visibility.chunk = 0;
    return visibility.keys_of(token, tile.sequence.lengths);
  }

  ONCHIP_INLINE void mask(float (&scores)[kKeys / 2], int first_key) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range keys = keys_of(own_row(r).token);
      fragment::keep_columns(scores, r, {keys.begin - first_key, keys.end - first_key}, kMinusInfinity);
    }
  }

  ONCHIP_INLINE void mask_drafts(float (&scores)[kKeys / 2], int first_key) const {
    if constexpr (kScore.tree) {
      const Lengths lengths = tile.sequence.lengths;
      if (!ptx::uniform(lengths.keys > 0 && first_key + kKeys > lengths.position(0))) return;
#pragma unroll
      for (int r = 0; r < 2; ++r) hide_by_tree(scores, r, params.tree, tile.sequence, own_row(r).token, first_key);
    }
  }

  ONCHIP_INLINE void start_dropout(DropoutRow (&streams)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Row own = own_row(r);
      streams[r] =
          dropout_row(dropout_head_key(params.dropout.current_seed(), tile.sequence.index, own.head), own.token);
    }
  }

  ONCHIP_INLINE void drop(float (&p)[kKeys / 2], const DropoutRow (&streams)[2], int first_key) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int key = first_key + fragment::first_column() + fragment::column(i);
      if (!dropout_keeps(streams[fragment::half(i)], key, params.dropout.threshold)) p[i] = 0;
    }
  }
};

}  // namespace onchip
