// A consumer warpgroup of the backward kernel. It keeps dK and dV of 64 keys in registers. S and dP are computed
// transposed, so that P and dS feed those two products from registers; dS also goes to shared memory, for dQ.
#pragma once

#include "sm90/backward/epilogue.cuh"
#include "sm90/backward/queries.cuh"

namespace onchip {

// kOwnSlabs is how many slabs of dQ this warpgroup computes.
template <int kOwnSlabs>
class BackwardConsumer {
 public:
  ONCHIP_INLINE BackwardConsumer(BackwardShared& shared, const BackwardParams& params, int group)
      : shared_(shared),
        params_(params),
        ping_pong_(group),
        group_(group),
        warp_(ptx::uniform(threadIdx.x / 32 - 4)),
        d_q_(shared, group, warp_) {}

  ONCHIP_INLINE void run() {
    for (TilePlace place;; place.advance(), tile_at_.advance()) {
      const BackwardTile& tile = shared_.tiles.wait(place);
      if (!ptx::uniform(tile.live)) return;
      begin_tile();
      const Range unmasked{ptx::uniform(tile.unmasked.begin), ptx::uniform(tile.unmasked.end - kRows + 1)};
      const BackwardWork& work = params_.work;
      const int stride = kRows * work.splits.value();
      const int blocks = ptx::uniform(tile.blocks);
      int first_row = ptx::uniform(work.first_row(tile.sequence.lengths, tile.first_block));
      const int last_row = first_row - (blocks - 1) * stride;
      first_row -= ptx::uniform(tile.skipped) * stride;
      int head = 0;
      int left = blocks * work.group_heads;
      if (left > 0) wait_for_rows();
      start_next_scores();
#pragma unroll 1
      for (; left > 0; --left) {
        const RowFacts& facts = shared_.facts[q_at_.stage()];
        const ListedBlock listed{kMasked ? ptx::uniform(facts.listed.code) : 0};
        if constexpr (kMasked) first_row = work.first_row(work.grid.sequences.tokens, listed.id());
        step({params_, tile, facts, shifts_, first_row, 16 * warp_, head, listed.partial()},
             !unmasked.contains(first_row), left > 1);
        if (++head == work.group_heads) {
          head = 0;
          first_row -= first_row == last_row ? (1 - blocks) * stride : stride;
        }
      }
      ptx::keep_alive<kHeldKeys / 4>(keys_);
      if constexpr (!kSums) d_q_.wait_for_idle_buffer();
      KeyEpilogue{shared_, params_, tile, warp_, d_q_.idle_buffer()}.run(d_k_, d_v_, tile_at_);
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  static constexpr bool kSums = kOwnSlabs > 0;
  static constexpr int kHeldKeys = kConfig.tiling.held_keys;
  static constexpr int kValueParts = kForValues ? kConfig.tiling.value_parts : 1;

  ONCHIP_INLINE void begin_tile() {
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) d_k_[i] = 0;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) d_v_[i] = 0;
    if constexpr (kForKeys) ptx::pin(d_k_);
    if constexpr (kForValues) ptx::pin(d_v_);
    shared_.k_pipeline.wait(tile_at_);
    shared_.k.template read_fragment<kHeldKeys>(keys_, 16 * warp_);
    if constexpr (kForKeys) shared_.v_pipeline.wait(tile_at_);
  }

  ONCHIP_INLINE void wait_for_rows() {
    shared_.q_pipeline.wait(q_at_);
    shared_.d_out_pipeline.wait(d_out_at_);
  }

  // After a tile's last step this reads leftovers, which nothing uses.
  ONCHIP_INLINE void start_next_scores() { read_shifts(shifts_, scores_, shared_.facts[q_at_.stage()]); }

  // All other work overlaps a product: the exponentials run under dP, dS under dV, and the hand-over of dQ under dK.
  ONCHIP_INLINE void step(const StepScores& block, bool masked, bool has_next) {
    const Cursor<kQueryStages> q_at = q_at_;
    const Cursor<kGradientStages> d_out_at = d_out_at_;
    const auto queries = shared_.q[q_at.stage()].operand();
    const auto d_out = shared_.d_out[d_out_at.stage()].operand();
    q_at_.advance();
    d_out_at_.advance();

    [[maybe_unused]] Scores fresh, d_p;
    Scores& scores = kShiftsFirst ? scores_ : fresh;
    RoundedScores p, d_scores;
    const bool looks_up = __any_sync(ptx::kAllLanes, (kShiftsFirst ? scores_[0] : shifts_[0].x) == RowFacts::kLookUp);
    if constexpr (kShiftsFirst) ptx::pin(scores_);
    ping_pong_.take();
    issue_first<kDepth, kHeldKeys>(scores, keys_, shared_.k, queries, kShiftsFirst);
    if constexpr (kForKeys) issue_first<kColumns, 0>(d_p, nullptr, shared_.v[0], d_out, false);
    ping_pong_.pass();
    const KeyBits<kRows> bits = block.fetch_mask();
    if constexpr (kBiased) shared_.bias_pipeline.wait(bias_at_);
    ptx::wgmma_wait<kForKeys ? 1 : 0>();
    ptx::pin(scores);
    block.to_p(scores, p, masked, looks_up, bits, kBiased ? &shared_.bias[bias_at_.stage()] : nullptr);
    if constexpr (kBiased) {
      shared_.bias_pipeline.release(bias_at_);
      bias_at_.advance();
    }

    constexpr int kPartRows = kRows / kValueParts;
#pragma unroll
    for (int row = 0; row < kRows; row += kPartRows) {
      if constexpr (kForValues) {
        block.round_p(p, scores, row / 2, (row + kPartRows) / 2);
        issue_gradient<kPartRows>(d_v_, p + row / 4, d_out.from_row(row));
      }
      if constexpr (kForKeys) {
        if (row == 0) {
          ptx::wgmma_wait<kForValues ? 1 : 0>();
          ptx::pin(d_p);
          if constexpr (!kForValues) shared_.d_out_pipeline.release(d_out_at);
        }
        block.to_gradients(d_scores, scores, d_p, row / 2, (row + kPartRows) / 2);
      }
    }

    if constexpr (!kSums) {
      d_q_.wait_for_idle_buffer();
      d_q_.share(d_scores);
      d_q_.skip();
      issue_gradient<kRows>(d_k_, d_scores, queries);
    } else if constexpr (kForKeys) {
      QueryGradients::Slab d_q[kOwnSlabs];
      d_q_.share(d_scores);
      d_q_.issue(d_q);
      issue_gradient<kRows>(d_k_, d_scores, queries);
      // Waits go ahead of the stores, or they would queue behind them.
      if (has_next) wait_for_rows();
      const Outbox::Target target = d_q_.open_outbox();
      ptx::wgmma_wait<kOwnSlabs>();
      if constexpr (kForValues) {
        ptx::pin<kRows / 4>(p);
        shared_.d_out_pipeline.release(d_out_at);
      }
      d_q_.write(d_q[0], 0, target);
      if constexpr (kOwnSlabs == 2) {
        ptx::wgmma_wait<1>();
        d_q_.write(d_q[kOwnSlabs - 1], 1, target);
      }
      d_q_.close_outbox();
    }
    constexpr bool kSentQueries = kSums && kForKeys;
    // Under kLoneSums this comes after the releases below: a warpgroup that is ahead must not hold its rows while it
    // waits, and until then dQ occupies the registers of the scores.
    if constexpr (!kLoneSums) {
      if (has_next && !kSentQueries) wait_for_rows();
      start_next_scores();
    }
    ptx::wgmma_wait<0>();
    ptx::pin<kRows / 4>(kForKeys ? d_scores : p);
    if constexpr (kForKeys) ptx::pin(d_k_);
    if constexpr (kForValues) ptx::pin(d_v_);
    if constexpr (!kSentQueries) shared_.d_out_pipeline.release(d_out_at);
    shared_.q_pipeline.release(q_at);
    if constexpr (kLoneSums) {
      if (has_next && !kSentQueries) wait_for_rows();
      start_next_scores();
    }
  }

  // S = K Q^T, or dP = V dO^T.
  template <int kWidth, int kHeld, typename Kept, typename Streamed>
  ONCHIP_INLINE void issue_first(Scores& result, const u32* held, const Kept& kept, Streamed streamed, bool add) const {
    ptx::wgmma_fence();
    multiply_by_transpose<kDtype, kWidth, kHeld>(result, held, kept.operand().from_row(group_ * kWarpgroupRows),
                                                 streamed, add);
    ptx::wgmma_commit();
  }

  // dV += P dO, or dK += dS Q, over kSummed rows.
  template <int kSummed, int kCount, typename Streamed>
  static ONCHIP_INLINE void issue_gradient(float (&sum)[kCount], u32* left, Streamed right) {
    ptx::pin<kSummed / 4>(left);
    ptx::wgmma_fence();
    multiply<kDtype, kSummed>(sum, left, right, true);
    ptx::wgmma_commit();
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  const PingPong<2, kConfig.tiling.ping_pong> ping_pong_;
  const int group_;
  const int warp_;
  QueryGradients d_q_;

  Cursor<1> tile_at_;
  Cursor<kQueryStages> q_at_;
  Cursor<kGradientStages> d_out_at_;
  Cursor<kBiasStages> bias_at_;

  Scores scores_;  // carried from step to step under kShiftsFirst
  Shifts shifts_;
  u32 keys_[kDepth / 4];
  float d_k_[kDepth / 2];
  float d_v_[kColumns / 2];
};

}  // namespace onchip
