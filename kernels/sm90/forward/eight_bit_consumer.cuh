// A consumer warpgroup of the forward kernel, in 8 bits. It issues each block's P V together with the next block's
// Q K^T, and does its bookkeeping while they run. Its softmax is short, and runs under the other warpgroups' products.
#pragma once

#include "sm90/forward/eight_bit_rows.cuh"
#include "sm90/forward/products.cuh"

namespace onchip {

class ForwardConsumer : ForwardProducts {
 public:
  ONCHIP_INLINE ForwardConsumer(ForwardShared& shared, const ForwardParams& params, int group)
      : ForwardProducts(shared, params, group), rows_(shared, warp_) {}

  ONCHIP_INLINE void run() {
    if (!find_tile()) return;
    EightBitRows::Queries queries;
    rows_.fetch(queries, rows(), true);
    while (true) {
      begin_tile(queries);
      // The usual block stays in the inner loop, whose only jump is the one back. Warps leave it one by one, but all
      // issue their products from the same instructions, as wgmma requires.
      float unscale;
#pragma unroll 1
      while (unscale = weigh(), key_ != last_key_) {
#pragma unroll 1
        do next_block(unscale);
        while (is_usual_ && rows_.weigh_if_steady(p_, scores_, params_, unscale));
      }
      if constexpr (kRoundsQueries) shared_.q_pipeline.wait(q_at_);
      release_queries();
      ptx::keep_alive<kHeld / 4>(queries_);
      issue_output(value_operand(), true);
      const bool skips = !kMasked && ptx::uniform(key_ != last_key_of(rows().tile));
      if (skips) ping_pong_.take(), ping_pong_.pass();

      const TilePlace finished = place_;
      place_.advance();
      const bool has_next = find_tile();
      rows_.fetch(queries, rows(), has_next);
      finish_output<0>();
      if (skips) skip(shared_.k_pipeline, k_at_), skip(shared_.v_pipeline, v_at_);
      rows_.add_sum_of_p(sums_, unscale);
      rows_.finish(sums_, params_, finished);
      if (!has_next) return;
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  static ONCHIP_INLINE int last_key_of(const ForwardTile& tile) { return tile.first_key + (tile.blocks - 1) * kKeys; }

  // A warpgroup that sees nothing of the last block leaves it out, and so prepares its next tile under the others'
  // products. Leaving out more could stall the loaders, which find that tile.
  ONCHIP_INLINE bool find_tile() {
    if (!ForwardProducts::find_tile()) return false;
    if constexpr (!kMasked) {
      const Row last = params_.work.row_from_first(kWarpgroupRows * (group_ + 1) - 1);
      const int end = rows().keys_of(rows().tile.first_token + last.token).end;
      if (ptx::uniform(end <= last_key_) && last_key_ != key_) last_key_ -= kKeys;
    }
    return true;
  }

  // Until the stage is full, a release would count for the block before.
  static ONCHIP_INLINE void skip(Pipeline<kStages>& pipeline, Cursor<kStages>& at) {
    pipeline.wait(at);
    pipeline.release(at);
    at.advance();
  }

  // A warpgroup that rounds its own rows of Q waits for no other. Q's stage then brings only the destination.
  ONCHIP_INLINE void begin_tile(EightBitRows::Queries& queries) {
    rows_.begin_tile(queries, rows(), shared_.q[q_at_.stage()]);
    if constexpr (kRoundsQueries) {
      ptx::publish_shared_writes();
      ptx::named_sync<kWarpgroupThreads>(1 + kGroups + group_);
    }
    for (float& sum : sums_) sum = 0;
    for (int i = kConfig.key_rows() / 2; i < kConfig.score_columns() / 2; ++i) products_[i] = 0;  // never read
    if constexpr (!kRoundsQueries) shared_.q_pipeline.wait(q_at_);
    hold_queries();
    wait_for_keys();
    ping_pong_.take();
    find_scores([] {});
  }

  ONCHIP_INLINE void next_block(float unscale) {
    key_ += kKeys;
    ping_pong_.take();
    issue_output(value_operand(), true);
    find_scores([&] {
      finish_output<1>();
      rows_.add_sum_of_p(sums_, unscale);
    });
  }

  // While the block's Q K^T runs, this gets ready for its softmax and for the products after that.
  template <typename Finish>
  ONCHIP_INLINE void find_scores(Finish finish_previous) {
    rows_.preset(products_);
    issue_scores(query_operand(), key_operand());
    pass_turn();
    rows_.begin_block(k_at_.stage());
    is_plain_ = kFolded && (!rows_.has(BlockNote::kUnevenKeys | BlockNote::kUnevenValues) &
                            unmasked_.contains(masks_.key(key_)) & !masks_.is_partial());
    is_usual_ = is_plain_ & !rows_.has(BlockNote::kAny) & (key_ != last_key_);
    finish_previous();
    shared_.v_pipeline.wait(v_at_);
    Cursor<kStages> next = k_at_;
    next.advance();
    if (key_ != last_key_) shared_.k_pipeline.wait(next);
    ptx::wgmma_wait<0>();
    release_keys();
  }

  // For any block. Returns what its sum of P is to be multiplied by.
  ONCHIP_INLINE float weigh() {
    const int key = masks_.key(key_);
    rows_.prepare(scores_, params_);
    if (!is_plain_) {
      rows_.unscale(scores_, rows(), key);
      masks_.modify(scores_, shared_, rows(), key);
      rows_.lift(scores_, rows(), key);
      hide_scores(key);
      ptx::pin(scores_);  // or ptxas spills
    }
    return rows_.weigh(p_, scores_, sums_, rows(), key);
  }

  EightBitRows rows_;
  bool is_plain_;  // its scores need no change
  bool is_usual_;  // and it has no other work, nor is it the last
};

}  // namespace onchip
