// Applies the score function, with its bias, and a mask to a forward consumer's blocks. Plain attention gets no
// code from this file.
#pragma once

#include "common/mask_bits.cuh"
#include "sm90/forward/shared.cuh"

namespace onchip {

class MaskWalk {
 public:
  ONCHIP_INLINE void begin_tile(const ForwardParams& params, const ForwardTile& tile) {
    if constexpr (kMasked) {
      list_.begin(tile, kMaskFunction && ptx::uniform(tile.lacks_bits) != 0);
      upcoming_ = list_.read(params, tile);
    }
  }

  // Goes before a block's product, whose registers are then free for the mask function.
  ONCHIP_INLINE void run_function(const WarpRows& rows) {
    if constexpr (kMaskFunction) {
      if (list_.lacks_bits() && ptx::uniform(upcoming_.lacks_bits())) rows.fetch_bits<false>(bits_, {upcoming_.code});
    }
  }

  // Goes between issuing a block's product and waiting for it, which hides these waits.
  ONCHIP_INLINE void next_block(ForwardShared& shared, const WarpRows& rows) {
    if constexpr (kMasked) {
      block_ = {ptx::uniform(upcoming_.code), upcoming_.bits_at};
      upcoming_ = list_.read(rows.params, rows.tile);
      const bool lacks_bits = list_.lacks_bits() && ptx::uniform(block_.lacks_bits());
      if (block_.partial() && !lacks_bits) rows.fetch_bits<true>(bits_, block_);
    }
    for (int r = 0; r < 2; ++r) terms_[r] = rows.head_terms(r);
    if constexpr (kBiased) shared.bias_pipeline.wait(bias_at_);
  }

  // The block's first key, given what that would be if no block were skipped.
  ONCHIP_INLINE int key(int in_order) const { return kMasked ? block_.id() : in_order; }

  ONCHIP_INLINE bool is_partial() const { return kMasked && block_.partial(); }

  ONCHIP_INLINE void modify(float (&scores)[kKeys / 2], ForwardShared& shared, const WarpRows& rows, int first_key) {
    const ScoreMod<kScore> mods[] = {rows.score_mod(0, first_key, terms_[0]), rows.score_mod(1, first_key, terms_[1])};
    const int lane = kBiased ? ptx::lane_here() : 0;
    float bias[8] = {};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (kBiased && i % 8 == 0) shared.bias[bias_at_.stage()].read(bias, rows.first, 2 * i, lane);
      scores[i] = mods[fragment::half(i)](scores[i], bias[i % 8], 0, fragment::column(i)).value;
    }
    if constexpr (kBiased) {
      shared.bias_pipeline.release(bias_at_);
      bias_at_.advance();
    }
  }

  ONCHIP_INLINE void hide(float (&scores)[kKeys / 2]) const {
    if constexpr (kMasked) {
      if (block_.partial()) bits_.hide(scores, kMinusInfinity);
    }
  }

 private:
  ListReader list_;
  HeadTerms terms_[2];
  ListedBlock block_, upcoming_;
  RowBits bits_;
  Cursor<kBiasStages> bias_at_;
};

}  // namespace onchip
