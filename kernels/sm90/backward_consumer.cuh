// A consumer warpgroup of the backward kernel. It keeps dK and dV of 64 keys in registers. S and dP are computed
// transposed, so that P and dS feed those two products from registers; dS also goes to shared memory, for dQ.
#pragma once

#include "sm90/backward_scores.cuh"

namespace onchip {

class BackwardConsumer {
 public:
  ONCHIP_INLINE BackwardConsumer(BackwardShared& shared, const BackwardParams& params, int group)
      : shared_(shared), params_(params), turns_(group), group_(group), warp_(ptx::uniform(threadIdx.x / 32 - 4)) {}

  ONCHIP_INLINE void run() {
    for (TilePlace place;; place.advance(), tile_at_.advance()) {
      const BackwardTile& tile = shared_.tiles.wait(place);
      if (!ptx::uniform(tile.live)) return;
      begin_tile();
      const Range unmasked{ptx::uniform(tile.unmasked.begin), ptx::uniform(tile.unmasked.end - kRows + 1)};
      int first_row = ptx::uniform(params_.work.first_row(tile.sequence.lengths, tile.first_block));
      int head = 0;
      int left = ptx::uniform(tile.blocks) * params_.work.group_heads;
      if (left > 0) wait_for_rows(q_at_, d_out_at_);
      start_next_scores();
#pragma unroll 1
      for (; left > 0; --left) {
        step({params_, tile, shared_.facts[q_at_.stage()], shifts_, first_row, 16 * warp_}, !unmasked.contains(first_row), left > 1);
        if (++head == params_.work.group_heads) {
          head = 0;
          first_row -= kRows * params_.work.splits.value();
        }
      }
      finish_tile(tile);
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  static constexpr int kHeldKeys = kConfig.tiling.held_keys;
  static constexpr int kHeldValues = kConfig.tiling.held_values;
  static constexpr int kValueParts = kForValues ? kConfig.tiling.value_parts : 1;
  static constexpr bool kStagesInScores = !kConfig.tiling.own_staging && kRows >= 64 && !(kConfig.tiling.order & 32);
  static constexpr bool kStagesInValues = !kConfig.tiling.own_staging && !kStagesInScores;
  static constexpr int kOrder = kConfig.tiling.order;
  // The warpgroups share out the slabs of dQ or, when there is only one, its rows.
  static constexpr int kOwnSlabs = ceil_div(kSlabs, 2);
  static constexpr int kOwnRows = kSlabs == 1 ? kRows / 2 : kRows;
  using QueryGradients = float[kOwnSlabs][kOwnRows / 2];

  ONCHIP_INLINE void begin_tile() {
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) d_k_[i] = 0;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) d_v_[i] = 0;
    if constexpr (kForKeys) ptx::pin(d_k_);
    if constexpr (kForValues) ptx::pin(d_v_);
    shared_.k_pipeline.wait(tile_at_);
    shared_.k.read_fragment<kHeldKeys>(keys_, 16 * warp_);
    if constexpr (kForKeys) shared_.v_pipeline.wait(tile_at_);
    if constexpr (kForKeys) shared_.v[0].read_fragment<kHeldValues>(values_, 16 * warp_);
  }

  ONCHIP_INLINE void wait_for_rows(Cursor<kQueryStages> q_at, Cursor<kGradientStages> d_out_at) {
    shared_.q_pipeline.wait(q_at);
    shared_.d_out_pipeline.wait(d_out_at);
  }

  // After a tile's last step this reads leftovers, which nothing uses.
  ONCHIP_INLINE void start_next_scores() {
    read_shifts(shifts_, scores_, shared_.facts[q_at_.stage()]);
  }

  // Each stretch of other work runs under a product: the exponentials under dP, dS under dV, and sending under dK.
  ONCHIP_INLINE void step(const StepScores& block, bool masked, bool has_next) {
    const Cursor<kQueryStages> q_at = q_at_;
    const Cursor<kGradientStages> d_out_at = d_out_at_;
    const auto queries = shared_.q[q_at.stage()].operand();
    const auto d_out = shared_.d_out[d_out_at.stage()].operand();
    q_at_.advance();
    d_out_at_.advance();

    Scores fresh, d_weights;
    Scores& scores = kShiftsFirst ? scores_ : fresh;
    PackedScores weights, d_scores;
    if constexpr (kShiftsFirst) ptx::pin(scores_);
    turns_.take();
    issue_first<kDepth, kHeldKeys>(scores, keys_, shared_.k, queries, kShiftsFirst);
    if constexpr (kForKeys) issue_first<kColumns, kHeldValues>(d_weights, values_, shared_.v[0], d_out, false);
    turns_.pass();
    ptx::wgmma_wait<kForKeys ? 1 : 0>();
    ptx::pin(scores);
    block.to_weights(scores, weights, masked);

    constexpr int kPartRows = kRows / kValueParts;
#pragma unroll
    for (int row = 0; row < kRows; row += kPartRows) {
      if constexpr (kForValues) {
        block.pack_weights(weights, scores, row / 2, (row + kPartRows) / 2);
        issue_gradient<kPartRows>(d_v_, weights + row / 4, d_out.from_row(row));
      }
      if constexpr (kForKeys) {
        if (row == 0) {
          if (kOrder & 4) shared_.q_pipeline.wait(q_at);
          ptx::wgmma_wait<kForValues ? 1 : 0>();
          ptx::pin(d_weights);
          if constexpr (!kForValues) shared_.d_out_pipeline.release(d_out_at);
        }
        block.to_gradients(d_scores, scores, d_weights, row / 2, (row + kPartRows) / 2);
      }
    }

    if constexpr (kForKeys) {
      QueryGradients d_q;
      share(d_scores);
      issue_query_gradient(d_q);
      issue_gradient<kRows>(d_k_, d_scores, queries);
      if (has_next && !(kOrder & 1)) wait_for_rows(q_at_, d_out_at_);
      shared_.outboxes[step_at_.stage()].ready.wait(step_at_.parity());
      ptx::wgmma_wait<kOwnSlabs>();
      if constexpr (kForValues) {
        ptx::pin<kRows / 4>(weights);
        shared_.d_out_pipeline.release(d_out_at);
      }
      send(d_q[0], 0);
      if constexpr (kOwnSlabs == 2) {
        ptx::wgmma_wait<1>();
        send(d_q[kOwnSlabs - 1], 1);
      }
      __syncwarp();
      shared_.outboxes[step_at_.stage()].written.arrive_as_warp();
      step_at_.advance();
    }
    if (has_next && (!kForKeys || (kOrder & 1))) wait_for_rows(q_at_, d_out_at_);
    start_next_scores();
    ptx::wgmma_wait<0>();
    ptx::pin<kRows / 4>(kForKeys ? d_scores : weights);
    if constexpr (kForKeys) ptx::pin(d_k_);
    if constexpr (kForValues) ptx::pin(d_v_);
    if constexpr (!kForKeys) shared_.d_out_pipeline.release(d_out_at);
    shared_.q_pipeline.release(q_at);
  }

  // S = K Q^T, or dP = V dO^T.
  template <int kWidth, int kHeld, typename Kept, typename Streamed>
  ONCHIP_INLINE void issue_first(Scores& result, const u32* held, const Kept& kept, Streamed streamed, bool add) const {
    ptx::wgmma_fence();
    multiply_by_transpose<kDtype, kWidth, kHeld>(result, held, kept.operand().from_row(group_ * kWarpgroupRows), streamed, add);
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

  ONCHIP_INLINE void share(const PackedScores& d_scores) {
    shared_.d_scores[step_at_.stage()].write_transposed(d_scores, 16 * warp_);
    ptx::publish_shared_writes();
    __syncwarp();
    shared_.d_scores_written[step_at_.stage()].arrive_as_warp();
  }

  ONCHIP_INLINE int own_slab(int i) const { return kSlabs == 1 ? 0 : 2 * i + group_; }
  ONCHIP_INLINE int first_own_row() const { return kSlabs == 1 ? group_ * kOwnRows : 0; }

  // dQ^T = K^T dS^T, over the keys of both warpgroups.
  ONCHIP_INLINE void issue_query_gradient(QueryGradients& d_q) {
    const auto d_scores = shared_.d_scores[step_at_.stage()].operand().from_row(first_own_row());
    shared_.d_scores_written[step_at_.stage()].wait(step_at_.parity());
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      // With three slabs the second warpgroup repeats one: a product under a branch would be serialised.
      multiply_transposes<kDtype, kKeys>(d_q[i], shared_.k.operand().from_slab(lesser(own_slab(i), kSlabs - 1)), d_scores);
      ptx::wgmma_commit();
    }
  }

  ONCHIP_INLINE void send(float (&d_q)[kOwnRows / 2], int i) {
    const Outbox& outbox = shared_.outboxes[step_at_.stage()];
    const int lane = ptx::lane();
    const int first_pair = first_own_row() / 2 + lane % 4;
    const int quad = warp_ % 4 * 8 + (lane / 4 ^ QuerySums::swizzle(lane));
    const int offset = first_pair * kPairBytes + own_slab(i) * QuerySums::kSlabBytes + quad * 16;
    ptx::pin(d_q);
    if (kSlabs == 3 && own_slab(i) == kSlabs) return;
    if constexpr (kSumBuffers > 0) {
      const u32 to = ptx::shared_address(&shared_.d_q[sum_buffer(step_at_)]) + offset;
#pragma unroll
      for (int n = 0; n < kOwnRows / 2; n += 4) ptx::store_shared_floats(to + n * kPairBytes, d_q + n);
    } else {
      char* const to = outbox.pairs + offset;
      const int skipped = outbox.first_pair - first_pair;
      const bool add = outbox.add;
#pragma unroll
      for (int n = 0; n < kOwnRows / 2; n += 4) {
        ptx::put_quad(to + n * kPairBytes, d_q + n, add && n >= skipped, !add && n >= skipped);
      }
    }
  }

  ONCHIP_INLINE void finish_tile(const BackwardTile& tile) {
    shared_.k_pipeline.release(tile_at_);
    if constexpr (kForKeys && !kStagesInValues) shared_.v_pipeline.release(tile_at_);
    if constexpr (kForValues) {
      store<kConfig.v_dim>(tile, d_v_, kConfig.score.dropout ? params_.dropout.kept_scale : 1.F, params_.d_v, params_.d_v_split_stride);
    }
    if constexpr (kForKeys) store<kConfig.head_dim>(tile, d_k_, params_.scale, params_.d_k, params_.d_k_split_stride);
    // The warps of a group meet, since the next dS crosses all their parts of the buffer.
    if constexpr (kStagesInScores) ptx::named_sync<kWarpgroupThreads>(3 + group_);
    if constexpr (kStagesInValues) {
      ptx::publish_shared_writes();
      __syncwarp();
      shared_.v_pipeline.release(tile_at_);
    }
  }

  template <int kDim, int kCount>
  ONCHIP_INLINE void store(const BackwardTile& tile, const float (&sum)[kCount], float factor, const View& to, i64 split_stride) {
    if (!to.present()) return;
    const int bytes = to.dtype == kFloat32 ? 4 : 2;
    const int first_key = tile.first_key + 16 * warp_;
    char* const first = to.as<char>() + (to.offset(tile.sequence.kv_origin, first_key, tile.kv_head) + tile.split * split_stride) * bytes;
    store_rows<kDtype, kDim, kConfig.aligned_out>(sum, {factor, factor}, to, params_.accumulate, staging(), [&](int row) {
      return RowPlace{first + row * (to.token_stride * bytes), first_key + row >= 0};
    });
  }

  ONCHIP_INLINE Staging& staging() {
    // Both groups have finished with the dS before last, and only this warp reads its 16 rows of V.
    if constexpr (kStagesInScores) {
      return reinterpret_cast<Staging*>(&shared_.d_scores[step_at_.stage()])[group_ * kRows / 16 + warp_ % 4];
    }
    return kStagesInValues ? reinterpret_cast<Staging*>(&shared_.v[0])[warp_] : shared_.staging[warp_];
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  const Turns<2, kConfig.tiling.take_turns> turns_;
  const int group_;
  const int warp_;

  Cursor<1> tile_at_;
  Cursor<kQueryStages> q_at_;
  Cursor<kGradientStages> d_out_at_;
  Cursor<2> step_at_;

  Scores scores_;
  Shifts shifts_;
  u32 keys_[kDepth / 4];
  u32 values_[kColumns / 4];
  float d_k_[kDepth / 2];
  float d_v_[kColumns / 2];
};

}  // namespace onchip
