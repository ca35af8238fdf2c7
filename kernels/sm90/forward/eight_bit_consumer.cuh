// A consumer warpgroup of the forward kernel, in 8 bits. Its softmax is short, and the other warpgroups keep the tensor
// cores busy, so it waits for each product. While it does, it gets ready for the next.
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
#pragma unroll 1
      while (step()) {
      }
      release_queries();
      ptx::keep_alive<kHeld / 4>(queries_);

      const TilePlace finished = place_;
      place_.advance();
      const bool has_next = find_tile();
      rows_.fetch(queries, rows(), has_next);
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
    query_operand_ = query_operand();
    begin_block();
  }

  ONCHIP_INLINE void begin_block() {
    wait_for_keys();
    key_operand_ = key_operand();
    rows_.begin_block(k_at_.stage());
  }

  // Returns whether the tile has another block.
  ONCHIP_INLINE bool step() {
    issue_scores(query_operand_, key_operand_);
    pass_turn();
    shared_.v_pipeline.wait(v_at_);
    const int key = masks_.key(key_);
    // Each jump costs, so most blocks pass all the rare cases in one.
    const bool is_plain = kFolded && (!rows_.has(BlockNote::kUnevenKeys | BlockNote::kUnevenValues) &
                                      unmasked_.contains(key) & !masks_.is_partial());
    ptx::wgmma_wait<0>();

    release_keys();
    rows_.convert(products_, params_);
    if (!is_plain) {
      rows_.unscale(scores_, rows(), key);
      masks_.modify(scores_, shared_, rows(), key);
      rows_.lift(scores_, rows(), key);
      hide_scores(key);
    }
    rows_.weigh(p_, scores_, sums_);

    issue_output(value_operand(), true);
    const float unscale = rows_.sum_exactly(scores_, rows(), key);
    const bool has_more = key_ != last_key_;
    key_ += kKeys;
    if (has_more) begin_block();
    finish_output();
    ptx::pin(scores_);  // or ptxas puts P among them, and has to move some
    rows_.add_sum_of_p(sums_, unscale);
    return has_more;
  }

  EightBitRows rows_;
  Operand<kRows * kSlabRowBytes> query_operand_;
  Operand<kConfig.key_rows() * kSlabRowBytes> key_operand_;
};

}  // namespace onchip
