// A consumer warpgroup of the backward kernel. It keeps dK and dV of 64 keys in registers. S and dP are computed
// transposed, so that P and dS feed those two products from registers; dS also goes to shared memory, for dQ.
#pragma once

#include "sm90/backward/epilogue.cuh"
#include "sm90/backward/queries.cuh"
#include "sm90/backward/scores.cuh"

namespace onchip {

template <bool kComputesQueries>
class BackwardConsumer {
 public:
  ONCHIP_INLINE BackwardConsumer(BackwardShared& shared, const BackwardParams& params, int group)
      : shared_(shared), params_(params), ping_pong_(group), group_(group), warp_(ptx::uniform(threadIdx.x / 32 - 4)) {}

  ONCHIP_INLINE void run() {
    for (TilePlace place;; place.advance(), tile_at_.advance()) {
      const BackwardTile& tile = shared_.tiles.wait(place);
      const int stride = kRows * ptx::uniform(tile.stride);
      if (stride == 0) return;
      begin_tile(tile);
      const bool lacks_keys = tile.first_key + 16 * warp_ < 0;
      // A function may give NaN for a row that does not exist.
      const int first_plain = kScore.function.scores ? max(tile.unmasked.begin, 0) : tile.unmasked.begin;
      const Range unmasked{ptx::uniform(lacks_keys ? kMaxTokens : first_plain),
                           ptx::uniform(tile.unmasked.end - kRows + 1)};
      const BackwardWork& work = params_.work;
      const int blocks = ptx::uniform(tile.blocks);
      const Lengths lengths{kMaskFunction ? ptx::uniform(tile.sequence.lengths.queries) : 0};
      int first_row = ptx::uniform(work.first_row(tile.sequence.lengths, tile.first_block));
      const int last_row = first_row - (blocks - 1) * stride;
      first_row -= ptx::uniform(tile.skipped) * stride;
      int head = 0;
      int left = blocks * work.tile_heads;
      if (left > 0) wait_for_rows();
      start_next_scores();
#pragma unroll 1
      for (; left > 0; --left) {
        const RowFacts& facts = shared_.facts[q_at_.stage()];
        const ListedBlock listed{kMasked ? ptx::uniform(facts.listed.code) : 0,
                                 kMaskFunction ? ptx::uniform(facts.listed.bits_at) : 0};
        if constexpr (kMasked)
          first_row = work.first_row(kMaskFunction ? lengths : work.grid.sequences.tokens, listed.id());
        step({params_, tile, facts, shifts_, first_row, 16 * warp_, head, listed}, !unmasked.contains(first_row),
             left > 1);
        if (++head == work.tile_heads) {
          head = 0;
          first_row -= first_row == last_row ? (1 - blocks) * stride : stride;
        }
      }
      ptx::keep_alive<kHeldKeys / 4>(keys_);
      if constexpr (kLone && !kComputesQueries) shared_.d_scores_pipeline.acquire(d_scores_at_);
      KeyEpilogue{shared_, params_, tile, warp_, static_cast<int>(d_scores_at_.stage())}.run(d_k_, d_v_, tile_at_);
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  static constexpr bool kLone = kLockstep && kSlabs == 1;
  // Then one consumer runs ahead, and the two do not want the exponential unit at the same time.
  static constexpr bool kOutOfStep = kQueryWarpgroup || kLone;
  static constexpr int kHeldKeys = kConfig.tiling.held_keys;
  static constexpr int kValueParts = kForValues ? kConfig.tiling.value_parts : 1;

  ONCHIP_INLINE void begin_tile(const BackwardTile& tile) {
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) d_k_[i] = 0;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) d_v_[i] = 0;
    if constexpr (kForKeys) ptx::pin(d_k_);
    if constexpr (kForValues) ptx::pin(d_v_);
    centred_ = kCentres && ptx::uniform(tile.centred) != 0;
    if constexpr (kCentredCopy) {
      if (centred_) write_centred_keys(shared_, params_.centres, tile, 16 * warp_, tile_at_);
    }
    shared_.k_pipeline.wait(tile_at_);
    shared_.k.template read_fragment<kHeldKeys>(keys_, 16 * warp_);
    if constexpr (kReleasesKeysEarly) {
      ptx::pin<kHeldKeys / 4>(keys_);
      __syncwarp();
      shared_.k_pipeline.release(tile_at_);
    }
    if constexpr (kForKeys) shared_.v_pipeline.wait(tile_at_);
  }

  ONCHIP_INLINE void wait_for_rows() {
    shared_.q_pipeline.wait(q_at_);
    shared_.d_out_pipeline.wait(d_out_at_);
  }

  // Loads from shared memory starve while S and dP saturate it, so these go a step ahead. After a tile's last step they
  // read leftovers, which nothing uses.
  ONCHIP_INLINE void start_next_scores() {
    const RowFacts& facts = shared_.facts[q_at_.stage()];
    looks_up_ = facts.looks_up;
    read_shifts(shifts_, facts);
  }

  // All other work overlaps a product: the exponentials run under dP, dS under dV, and the hand-over of dQ under dK.
  ONCHIP_INLINE void step(const StepScores& block, bool masked, bool has_next) {
    const Cursor<kQueryStages> q_at = q_at_;
    const Cursor<kGradientStages> d_out_at = d_out_at_;
    const auto queries = shared_.q[q_at.stage()].operand<kHalves>();
    const auto d_out = shared_.d_out[d_out_at.stage()].operand<kHalves>();
    q_at_.advance();
    d_out_at_.advance();

    [[maybe_unused]] Scores scores, d_p;
    RoundedScores p, d_scores;
    const bool looks_up = __any_sync(ptx::kAllLanes, looks_up_ != 0);
    KeyBits<kRows> bits;
    block.run_mask_function(bits);
    if constexpr (kHalves > 1) shared_.swap[0].open();
    ping_pong_.take();
    issue_first<kDepth, kHeldKeys>(scores, keys_, shared_.k, queries, block.facts, RowTerms::kShift);
    if constexpr (kForKeys) issue_first<kColumns, 0>(d_p, nullptr, shared_.v[0], d_out, block.facts, RowTerms::kDelta);
    ping_pong_.pass();
    block.fetch_mask(bits);
    if constexpr (kBiased) shared_.bias_pipeline.wait(bias_at_);
    ptx::wgmma_wait<kForKeys ? 1 : 0>();
    ptx::pin(scores);
    if constexpr (kHalves > 1) add_other_half(scores, d_p, q_at.stage(), d_out_at);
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
          if constexpr (!kForValues && kHalves == 1) shared_.d_out_pipeline.release(d_out_at);
        }
        block.to_gradients(d_scores, scores, d_p, row / 2, (row + kPartRows) / 2);
      }
    }

    if constexpr (kComputesQueries) {
      finish_in_lockstep(d_scores, p, queries, d_out_at, has_next);
    } else if constexpr (kForKeys) {
      // dK's product leaves shared memory room for the stores, but in lockstep the other consumer is waiting for them.
      if constexpr (!kLockstep) issue_gradient<kRows>(d_k_, d_scores, queries);
      shared_.d_scores_pipeline.acquire(d_scores_at_);
      share(d_scores);
      d_scores_at_.advance();
      if constexpr (kLockstep) issue_gradient<kRows>(d_k_, d_scores, queries);
    }
    if constexpr (!kOutOfStep) {
      if (has_next && !kComputesQueries) wait_for_rows();
      start_next_scores();
    }
    ptx::wgmma_wait<0>();
    if constexpr (kForKeys) ptx::pin<kRows / 4>(d_scores), ptx::pin(d_k_);
    if constexpr (kForValues) ptx::pin(d_v_);
    if constexpr (kForValues && !kComputesQueries) {
      ptx::pin<kRows / 4>(p);
      shared_.d_out_pipeline.release(d_out_at);
    }
    shared_.q_pipeline.release(q_at);
    // A consumer that is ahead must not hold its rows while it waits.
    if constexpr (kOutOfStep) {
      if (has_next && !kComputesQueries) wait_for_rows();
      start_next_scores();
    }
  }

  // S is sent while the tensor cores finish dP.
  ONCHIP_INLINE void add_other_half(Scores& scores, Scores& d_p, u32 parity, Cursor<kGradientStages> d_out_at) {
    auto& swap = shared_.swap[0];
    const char* const inbox = shared_.staging[0].bytes;
    swap.send(scores, inbox, parity);
    if constexpr (kForKeys) {
      ptx::wgmma_wait<0>();
      ptx::pin(d_p);
      shared_.d_out_pipeline.release(d_out_at);
      swap.send(d_p, inbox + swapped_bytes(kRows), parity);
    }
    swap.receive(scores, inbox, parity);
    if constexpr (kForKeys) swap.receive(d_p, inbox + swapped_bytes(kRows), parity);
  }

  ONCHIP_INLINE void share(const RoundedScores& d_scores) {
    // Few registers, or scores that are not linear, leave none for the address.
    const int lane = kOutOfStep || !kScore.keeps_hidden() ? ptx::lane_here() : ptx::lane();
    shared_.d_scores[d_scores_at_.stage()].write_transposed(d_scores, 16 * warp_, lane);
    ptx::publish_shared_writes();
    __syncwarp();
    shared_.d_scores_pipeline.full(d_scores_at_).arrive_as_warp();
  }

  // Computes this warpgroup's slab of dQ, and stages it under dK's product.
  template <typename Queries>
  ONCHIP_INLINE void finish_in_lockstep(RoundedScores& d_scores, RoundedScores& p, Queries queries,
                                        Cursor<kGradientStages> d_out_at, bool has_next) {
    // A part of dK's product covers the wait for the other warpgroup.
    constexpr int kEarly = kLone ? 0 : kRows / 32 * 16;
    const int slab = kLone ? 0 : group_;
    Outbox& outbox = shared_.outboxes[d_scores_at_.stage()];
    share(d_scores);
    if constexpr (kEarly > 0) issue_gradient<kEarly>(d_k_, d_scores, queries);
    shared_.d_scores_pipeline.wait(d_scores_at_);
    if constexpr (kSumsRows) {
      if (centred_ && slab == 0) sum_rows(shared_, d_scores_at_, warp_);
    }
    QuerySlab d_q;
    issue_queries(d_q, shared_, centred_, d_scores_at_, slab);
    issue_gradient<kRows - kEarly>(d_k_, d_scores + kEarly / 4, queries.from_row(kEarly));
    // Waits go ahead of the stores, or they would queue behind them.
    if (has_next) wait_for_rows();
    outbox.ready[0].wait(d_scores_at_.parity());
    ptx::wgmma_wait<1>();
    ptx::pin<kRows / 4>(p);
    shared_.d_out_pipeline.release(d_out_at);
    if constexpr (kLone) shared_.d_scores_pipeline.release(d_scores_at_);
    ptx::pin(d_q);
    const int lane = kScore.keeps_hidden() ? ptx::lane() : ptx::lane_here();
    stage_queries(d_q, sum_slab(shared_, d_scores_at_, slab) + first_quad(warp_, lane));
    outbox.hand_over(0);
    d_scores_at_.advance();
  }

  // S = K Q^T, or dP = V dO^T.
  template <int kWidth, int kHeld, typename Kept, typename Streamed>
  ONCHIP_INLINE void issue_first(Scores& result, const u32* held, const Kept& kept, Streamed streamed,
                                 const RowFacts& facts, int term) const {
    ptx::forget<kRows / 2>(result);  // or the compiler keeps it alive around the loop
    ptx::wgmma_fence();
    multiply_by_transpose<kDtype, kWidth, kHeld>(
        result, held, kept.template operand<kHalves>().from_row(group_ * kWarpgroupRows), streamed, false);
    if constexpr (kRowTerms) shared_.pickers[0].add(result, term, &facts.row_terms[0]);
    ptx::wgmma_commit();
  }

  // dV += P dO, or dK += dS Q, over kSummed rows.
  template <int kSummed, int kCount, typename Streamed>
  static ONCHIP_INLINE void issue_gradient(float (&sum)[kCount], u32* left, Streamed right) {
    ptx::pin<kSummed / 4>(left);
    ptx::wgmma_fence();
    multiply<kDtype, kSummed, kQueryWarpgroup>(sum, left, right, true);
    ptx::wgmma_commit();
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  const PingPong<2, !kForKeys> ping_pong_;
  const int group_;
  const int warp_;

  Cursor<1> tile_at_;
  Cursor<kQueryStages> q_at_;
  Cursor<kGradientStages> d_out_at_;
  Cursor<kBiasStages> bias_at_;
  Cursor<2> d_scores_at_;
  bool centred_ = false;

  int looks_up_;
  Shifts shifts_;
  u32 keys_[kDepth / 4];
  float d_k_[kDepth / 2];
  float d_v_[kColumns / 2];
};

}  // namespace onchip
