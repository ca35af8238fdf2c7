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
      float unscale;
#pragma unroll 1
      while (unscale = weigh(), key_ != last_key_) {
        key_ += kKeys;
        ping_pong_.take();
        issue_output(value_operand(), true);
        issue_scores(query_operand(), key_operand());
        begin_block([&] {
          finish_output<1>();
          rows_.add_sum_of_p(sums_, unscale);
        });
      }
      release_queries();
      ptx::keep_alive<kHeld / 4>(queries_);
      issue_output(value_operand(), true);

      const TilePlace finished = place_;
      place_.advance();
      const bool has_next = find_tile();
      rows_.fetch(queries, rows(), has_next);
      finish_output<0>();
      rows_.add_sum_of_p(sums_, unscale);
      rows_.finish(sums_, params_, finished);
      if (!has_next) return;
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  ONCHIP_INLINE void begin_tile(const EightBitRows::Queries& queries) {
    rows_.begin_tile(queries, rows(), shared_.q[q_at_.stage()]);
    if constexpr (kRoundsQueries) {
      ptx::publish_shared_writes();
      ptx::named_sync<kWarpgroupThreads>(1 + kGroups + group_);
    }
    for (float& sum : sums_) sum = 0;
    shared_.q_pipeline.wait(q_at_);
    hold_queries();
    wait_for_keys();
    ping_pong_.take();
    issue_scores(query_operand(), key_operand());
    begin_block([] {});
  }

  // While the block's Q K^T runs, this gets ready for its softmax and for the products after that.
  template <typename Finish>
  ONCHIP_INLINE void begin_block(Finish finish_previous) {
    pass_turn();
    rows_.begin_block(k_at_.stage());
    // Each jump costs, so most blocks pass all the rare cases in one.
    is_plain_ = kFolded && (!rows_.has(BlockNote::kUnevenKeys | BlockNote::kUnevenValues) &
                            unmasked_.contains(masks_.key(key_)) & !masks_.is_partial());
    finish_previous();
    shared_.v_pipeline.wait(v_at_);
    Cursor<kStages> next = k_at_;
    next.advance();
    if (key_ != last_key_) shared_.k_pipeline.wait(next);
    ptx::wgmma_wait<0>();
  }

  // Returns what the block's sum of P is to be multiplied by.
  ONCHIP_INLINE float weigh() {
    release_keys();
    const int key = masks_.key(key_);
    rows_.convert(products_, params_);
    if (!is_plain_) {
      rows_.unscale(scores_, rows(), key);
      masks_.modify(scores_, shared_, rows(), key);
      rows_.lift(scores_, rows(), key);
      hide_scores(key);
      ptx::pin(scores_);  // or ptxas spills
    }
    const float unscale = rows_.weigh(p_, scores_, sums_, rows(), key);
    ptx::forget<kKeys / 2>(scores_);
    return unscale;
  }

  EightBitRows rows_;
  bool is_plain_;
};

}  // namespace onchip
