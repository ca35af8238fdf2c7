// A consumer warpgroup's two products, and its places in the pipelines that feed them.
#pragma once

#include "sm90/forward/masks.cuh"

namespace onchip {

class ForwardProducts {
 protected:
  static constexpr int kHeld = kConfig.tiling.held_columns;
  static constexpr int kPRegisters = kConfig.p_registers();

  ONCHIP_INLINE ForwardProducts(ForwardShared& shared, const ForwardParams& params, int group)
      : shared_(shared),
        params_(params),
        ping_pong_(group),
        group_(group),
        warp_(ptx::uniform(threadIdx.x / 32 - 4 * kConfig.producers())) {}

  ONCHIP_INLINE WarpRows rows() const { return {params_, shared_.tiles.slot(place_), 16 * warp_}; }

  // Returns false after the last tile.
  ONCHIP_INLINE bool find_tile() {
    const ForwardTile& tile = shared_.tiles.wait(place_);
    const int blocks = ptx::uniform(tile.blocks);
    if (blocks == 0) return false;
    key_ = ptx::uniform(tile.first_key);
    last_key_ = key_ + (blocks - 1) * kKeys;
    const int plain_end = kScore.tree ? min(tile.unmasked.end, tile.sequence.lengths.position(0)) : tile.unmasked.end;
    unmasked_ = {ptx::uniform(tile.unmasked.begin), ptx::uniform(plain_end - kKeys + 1)};
    masks_.begin_tile(params_, tile);
    return true;
  }

  ONCHIP_INLINE void hold_queries() { shared_.q[q_at_.stage()].read_fragment<kHeld>(queries_, 16 * warp_); }

  ONCHIP_INLINE void wait_for_keys() {
    masks_.run_function(rows());
    if constexpr (kHalves > 1) shared_.swap[0].open();
    shared_.k_pipeline.wait(k_at_);
  }

  ONCHIP_INLINE auto query_operand() const {
    return shared_.q[q_at_.stage()].operand<kHalves>().from_row(group_ * kWarpgroupRows);
  }
  ONCHIP_INLINE auto key_operand() const { return shared_.k[k_at_.stage()].operand<kHalves>(); }
  ONCHIP_INLINE auto value_operand() const { return shared_.v[v_at_.stage()].operand<kHalves>(); }

  ONCHIP_INLINE void issue_scores(auto queries, auto keys) {
    ptx::wgmma_fence();
    multiply_by_transpose<kEightBits ? kBits.type : kDtype, kDepth, kHeld>(products_, queries_, queries, keys,
                                                                           kBits.type == kInt8);
    ptx::wgmma_commit();
  }

  // Goes between issuing the products and waiting for them.
  ONCHIP_INLINE void pass_turn() {
    ping_pong_.pass();
    masks_.next_block(shared_, rows());
  }

  // Once the scores are there.
  ONCHIP_INLINE void release_keys() {
    ptx::pin(products_);
    shared_.k_pipeline.release(k_at_);
    if constexpr (kHalves > 1) {
      shared_.swap[0].send(scores_, shared_.staging, k_at_.stage());
      shared_.swap[0].receive(scores_, shared_.staging, k_at_.stage());
    }
    k_at_.advance();
  }

  ONCHIP_INLINE void release_queries() {
    shared_.q_pipeline.release(q_at_);
    q_at_.advance();
  }

  ONCHIP_INLINE void hide_scores(int key) {
    if (!unmasked_.contains(key)) {
      rows().mask(scores_, key);
      rows().mask_drafts(scores_, key);
    }
    masks_.hide(scores_);
  }

  ONCHIP_INLINE void issue_output(auto values, bool add) {
    ptx::pin(sums_);
    ptx::pin<kPRegisters>(p_);
    ptx::wgmma_fence();
    multiply_values(sums_, values, add);
    ptx::wgmma_commit();
  }

  template <int kPending>
  ONCHIP_INLINE void finish_output() {
    ptx::wgmma_wait<kPending>();
    ptx::pin(sums_);
    ptx::pin<kPRegisters>(p_);
    shared_.v_pipeline.release(v_at_);
    v_at_.advance();
  }

  ForwardShared& shared_;
  const ForwardParams& params_;
  const PingPong<kGroups, kConfig.tiling.ping_pong> ping_pong_;
  const int group_;
  const int warp_;

  TilePlace place_;
  Cursor<kQueryStages> q_at_;
  Cursor<kStages> k_at_, v_at_;
  int key_, last_key_;  // the first keys of the current block and of the tile's last, if none were skipped
  Range unmasked_;      // first keys of blocks that need no mask

  u32 queries_[kDepth / 4];
  union {
    Products products_;
    Scores scores_;
  };
  u32 p_[kPRegisters];
  // The first product ignores these, but ptxas 12 serialises every wgmma if they are undefined.
  Sums sums_ = {};
  MaskWalk masks_;

 private:
  ONCHIP_INLINE void multiply_values(auto& sums, auto values, bool add) const {
    if constexpr (kEightBits) {
      values.multiply(sums, p_, add);
    } else {
      multiply<kDtype, kKeys, kConfig.source.gathered()>(sums, p_, values, add);
    }
  }
};

}  // namespace onchip
