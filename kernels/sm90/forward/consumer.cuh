// A consumer warpgroup of the forward kernel, in 16 bits. It issues each block's Q K^T together with the previous
// block's P V, and takes the softmax of the one while the tensor cores work on the other. This overlap carries on from
// tile to tile.
#pragma once

#include "common/online_softmax.cuh"
#include "sm90/forward/epilogue.cuh"
#include "sm90/forward/products.cuh"

namespace onchip {

class ForwardConsumer : ForwardProducts {
 public:
  ONCHIP_INLINE ForwardConsumer(ForwardShared& shared, const ForwardParams& params, int group)
      : ForwardProducts(shared, params, group) {}

  ONCHIP_INLINE void run() {
    if (!begin_tile()) return;
    start_scores();
    wait_for_scores<0>();
    first_softmax();
    fragment::pack<kDtype>(p_, scores_);
    while (true) {
      bool has_output = false;
#pragma unroll 1
      for (; key_ != last_key_; has_output = true) step(has_output);

      const TilePlace finished = place_;
      const RowSums sums = row_sums();
      place_.advance();
      if (!begin_tile()) {
        ptx::keep_alive<kHeld / 4>(queries_);
        start_output(has_output);
        finish_output<0>();
        return finish_tile(shared_, params_, finished, warp_, sums_, sums);
      }
      start_scores();
      start_output(has_output);
      wait_for_scores<1>();
      first_softmax();
      finish_output<0>();
      fragment::pack<kDtype>(p_, scores_);
      finish_tile(shared_, params_, finished, warp_, sums_, sums);
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  ONCHIP_INLINE bool begin_tile() {
    if (!find_tile()) return false;
    shared_.q_pipeline.wait(q_at_);
    hold_queries();
    return true;
  }

  ONCHIP_INLINE void step(bool has_output) {
    key_ += kKeys;
    start_scores();
    start_output(has_output);
    wait_for_scores<1>();
    float correction[2];
    const bool must_correct = softmax_.update(scores_, params_.score.gain, correction);
    finish_p();
    finish_output<0>();
    fragment::pack<kDtype>(p_, scores_);
    if (must_correct) fragment::scale_rows(sums_, correction);
  }

  ONCHIP_INLINE void start_scores() {
    const auto keys = key_operand();
    wait_for_keys();
    ping_pong_.take();
    issue_scores(query_operand(), keys);
  }

  ONCHIP_INLINE void start_output(bool add) {
    const auto values = value_operand();
    shared_.v_pipeline.wait(v_at_);
    issue_output(values, add);
  }

  template <int kPending>
  ONCHIP_INLINE void wait_for_scores() {
    pass_turn();
    ptx::wgmma_wait<kPending>();
    release_keys();
    if (key_ == last_key_) release_queries();
    const int key = masks_.key(key_);
    masks_.modify(scores_, shared_, rows(), key);
    hide_scores(key);
  }

  ONCHIP_INLINE void first_softmax() {
    softmax_.start(scores_, params_.score.gain);
    if constexpr (kConfig.score.dropout) rows().start_dropout(dropout_);
    finish_p();
  }

  ONCHIP_INLINE void finish_p() {
    if constexpr (kConfig.score.dropout) rows().drop(scores_, dropout_, masks_.key(key_));
    ptx::pin(scores_);
  }

  ONCHIP_INLINE RowSums row_sums() const {
    const float gain = kScore.natural() ? 1 : params_.score.gain;
    return {{softmax_.total(0), softmax_.total(1)}, {softmax_.offset(0, gain), softmax_.offset(1, gain)}};
  }

  OnlineSoftmax softmax_;
  DropoutRow dropout_[2];
};

}  // namespace onchip
