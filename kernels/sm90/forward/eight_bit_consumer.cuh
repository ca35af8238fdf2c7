// A consumer warpgroup of the forward kernel, in 8 bits. Its softmax is short, and the other warpgroups keep the tensor
// cores busy, so it waits for each product. P can then take the registers of the scores.
#pragma once

#include "ptx/wgmma_eight_bits.cuh"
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
      key_ -= kKeys;
#pragma unroll 1
      do step();
      while (key_ != last_key_);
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
  }

  ONCHIP_INLINE void step() {
    key_ += kKeys;
    issue_scores([&] { rows_.begin_block(k_at_.stage()); });
    pass_turn();
    // Most blocks get code without branches around the rare cases.
    const bool usual = rows_.is_usual() & unmasked_.contains(masks_.key(key_)) & (key_ != last_key_);
    ptx::wgmma_wait<0>();
    usual ? weigh<true>() : weigh<false>();
    ptx::forget<kKeys / 2>(scores_);
    issue_output(true);
    finish_output();
    rows_.add_sum_of_p(sums_);
  }

  template <bool kUsual>
  ONCHIP_INLINE void weigh() {
    release_keys<!kUsual>();
    const int key = masks_.key(key_);
    rows_.unscale<kUsual>(products_, rows(), key);
    masks_.modify(scores_, shared_, rows(), key);
    if constexpr (!kUsual) rows_.lift(scores_, rows(), key);
    hide_scores<!kUsual>(key);
    rows_.weigh<kUsual>(p_, scores_, sums_, rows(), key);
  }

  EightBitRows rows_;
};

}  // namespace onchip
