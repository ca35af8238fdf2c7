// A consumer warpgroup of the forward kernel. It issues each block's Q K^T together with the previous block's P V, and
// takes the softmax of the one while the tensor cores work on the other. This overlap carries on from tile to tile.
#pragma once

#include "sm90/forward/masks.cuh"
#include "sm90/forward/softmax.cuh"

namespace onchip {

class ForwardConsumer {
 public:
  ONCHIP_INLINE ForwardConsumer(ForwardShared& shared, const ForwardParams& params, int group)
      : shared_(shared),
        params_(params),
        ping_pong_(group),
        group_(group),
        warp_(ptx::uniform(threadIdx.x / 32 - 4 * kConfig.producers())) {}

  ONCHIP_INLINE void run() {
    ForwardSoftmax::prepare(shared_, warp_);
    if (!begin_tile()) return;
    issue_scores();
    wait_for_scores<0>();
    first_softmax();
    fragment::pack<kOperandType>(p_, scores_);
    while (true) {
      bool has_output = false;
#pragma unroll 1
      for (; key_ != last_key_; has_output = true) step(has_output);

      const TilePlace finished = place_;
      const RowSums sums = softmax_.sums(params_);
      place_.advance();
      if (!begin_tile()) {
        ptx::keep_alive<kHeld / 4>(queries_);
        issue_output(has_output);
        finish_output();
        return finish(finished, sums);
      }
      issue_scores();
      issue_output(has_output);
      wait_for_scores<1>();
      first_softmax();
      finish_output();
      fragment::pack<kOperandType>(p_, scores_);
      finish(finished, sums);
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  static constexpr int kHeld = kConfig.tiling.held_columns;
  static constexpr int kPRegisters = kConfig.p_registers();

  ONCHIP_INLINE void step(bool has_output) {
    key_ += kKeys;
    issue_scores();
    issue_output(has_output);
    // FP8 is bound by issuing instructions, so most of its blocks get code without branches around the rare cases.
    const bool usual = kFp8 && softmax_.is_even() & unmasked_.contains(key_) & (key_ != last_key_);
    wait_for_scores<1>();
    usual ? finish_step<true>() : finish_step<false>();
  }

  template <bool kUsual>
  ONCHIP_INLINE void finish_step() {
    finish_scores<kUsual>();
    float correction[2];
    const bool must_correct = softmax_.update<kUsual>(scores_, rows(), key_, correction);
    finish_p();
    finish_output();
    fragment::pack<kOperandType>(p_, scores_);
    // ptxas joins two conversions to E4M3 in one register only if nothing else writes their sources.
    if constexpr (kFp8) ptx::forget<kKeys / 2>(scores_);
    if (must_correct) softmax_.correct(out_, correction, shared_, warp_);
  }

  ONCHIP_INLINE void first_softmax() {
    finish_scores<false>();
    softmax_.start(scores_, rows(), key_);
    if constexpr (kConfig.score.dropout) rows().start_dropout(dropout_);
    finish_p();
  }

  ONCHIP_INLINE void finish(TilePlace finished, RowSums sums) {
    ForwardSoftmax::complete(out_, sums, {params_, shared_.tiles.slot(finished), 16 * warp_}, shared_, warp_);
    finish_tile(shared_, params_, finished, warp_, out_, sums);
  }

  ONCHIP_INLINE WarpRows rows() const { return {params_, shared_.tiles.slot(place_), 16 * warp_}; }

  ONCHIP_INLINE bool begin_tile() {
    const ForwardTile& tile = shared_.tiles.wait(place_);
    const int blocks = ptx::uniform(tile.blocks);
    if (blocks == 0) return false;
    key_ = ptx::uniform(tile.first_key);
    last_key_ = key_ + (blocks - 1) * kKeys;
    const int plain_end = kScore.tree ? min(tile.unmasked.end, tile.sequence.lengths.position(0)) : tile.unmasked.end;
    unmasked_ = {ptx::uniform(tile.unmasked.begin), ptx::uniform(plain_end - kKeys + 1)};
    softmax_.begin_tile(rows());
    masks_.begin_tile(params_, tile);
    shared_.q_pipeline.wait(q_at_);
    shared_.q[q_at_.stage()].read_fragment<kHeld>(queries_, 16 * warp_);
    return true;
  }

  ONCHIP_INLINE void issue_scores() {
    masks_.run_function(rows());
    const auto keys = shared_.k[k_at_.stage()].operand<kHalves>();
    if constexpr (kHalves > 1) shared_.swap[0].open();
    shared_.k_pipeline.wait(k_at_);
    softmax_.begin_block(shared_, k_at_.stage());
    ping_pong_.take();
    ptx::wgmma_fence();
    const auto queries = shared_.q[q_at_.stage()].operand<kHalves>().from_row(group_ * kWarpgroupRows);
    multiply_by_transpose<kOperandType, kDepth, kHeld>(products_, queries_, queries, keys, false);
    ptx::wgmma_commit();
  }

  template <int kPending>
  ONCHIP_INLINE void wait_for_scores() {
    ping_pong_.pass();
    masks_.next_block(shared_, rows());
    ptx::wgmma_wait<kPending>();
  }

  template <bool kUsual>
  ONCHIP_INLINE void finish_scores() {
    ptx::pin(products_);
    shared_.k_pipeline.release(k_at_);
    if constexpr (kHalves > 1) {
      shared_.swap[0].send(scores_, shared_.staging, k_at_.stage());
      shared_.swap[0].receive(scores_, shared_.staging, k_at_.stage());
    }
    k_at_.advance();
    if (!kUsual && key_ == last_key_) {
      shared_.q_pipeline.release(q_at_);
      q_at_.advance();
    }
    const int key = masks_.key(key_);
    softmax_.unscale<kUsual>(products_, rows(), key);
    masks_.modify(scores_, shared_, rows(), key);
    if constexpr (!kUsual) softmax_.lift(scores_, rows(), key);
    if (!kUsual && !unmasked_.contains(key)) {
      bool sees[2];
      rows().mask(scores_, key, sees);
      rows().mask_drafts(scores_, key);
      softmax_.skip_unseen(sees);
    }
    masks_.hide(scores_);
  }

  ONCHIP_INLINE void finish_p() {
    if constexpr (kConfig.score.dropout) rows().drop(scores_, dropout_, masks_.key(key_));
    ptx::pin(scores_);
  }

  ONCHIP_INLINE void issue_output(bool add) {
    const auto values = shared_.v[v_at_.stage()].operand<kHalves>();
    shared_.v_pipeline.wait(v_at_);
    ptx::pin(out_);
    ptx::pin<kPRegisters>(p_);
    ptx::wgmma_fence();
    multiply<kOperandType, kKeys, kConfig.source.gathered()>(out_, p_, values, add);
    ptx::wgmma_commit();
  }

  ONCHIP_INLINE void finish_output() {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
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
  float out_[kColumns / 2] = {};
  ForwardSoftmax softmax_;
  MaskWalk masks_;
  DropoutRow dropout_[2];
};

}  // namespace onchip
