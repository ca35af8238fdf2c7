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
#pragma unroll 1
      for (int left = ptx::uniform(tile.blocks) * params_.work.group_heads; left > 0; --left) {
        step({params_, tile, shared_.facts[q_at_.stage()], first_row, 16 * warp_}, !unmasked.contains(first_row));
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
  static constexpr bool kInRegisters = kConfig.tiling.kv_in_registers;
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
    shared_.k_pipeline.wait(tile_at_);
    if constexpr (kInRegisters) shared_.k.read_fragment(keys_, 16 * warp_);
    if constexpr (kForKeys) shared_.v_pipeline.wait(tile_at_);
    if constexpr (kForKeys && kInRegisters) shared_.v[0].read_fragment(values_, 16 * warp_);
  }

  ONCHIP_INLINE void step(const StepScores& block, bool masked) {
    Scores scores, d_weights;
    PackedScores weights, d_scores;
    shared_.q_pipeline.wait(q_at_);
    turns_.take();
    issue_first<kDepth>(scores, keys_, shared_.k, shared_.q[q_at_.stage()]);
    shared_.d_out_pipeline.wait(d_out_at_);
    if constexpr (kForKeys) issue_first<kColumns>(d_weights, values_, shared_.v[0], shared_.d_out[d_out_at_.stage()]);
    turns_.pass();
    ptx::wgmma_wait<kForKeys ? 1 : 0>();
    ptx::pin(scores);
    block.to_weights(scores, weights, masked);
    constexpr bool kEarly = kForValues && (!kForKeys || (kOrder & 1));
    if constexpr (kEarly) {
      block.pack_weights(weights, scores);
      issue_gradient(d_v_, weights, shared_.d_out[d_out_at_.stage()]);
    }
    if constexpr (kForKeys) {
      if (kOrder & 4) shared_.d_out_pipeline.wait(d_out_at_);
      ptx::wgmma_wait<kEarly ? 1 : 0>();
      ptx::pin(d_weights);
      if constexpr (!kForValues) shared_.d_out_pipeline.release(d_out_at_);
      block.to_gradients(d_scores, scores, d_weights);
      if constexpr (kForValues && !kEarly) block.pack_weights(weights, scores);
      if constexpr (kForValues && !kEarly && (kOrder & 8)) issue_gradient(d_v_, weights, shared_.d_out[d_out_at_.stage()]);
      share(d_scores);
      if constexpr (kForValues && !kEarly && !(kOrder & 8)) issue_gradient(d_v_, weights, shared_.d_out[d_out_at_.stage()]);
      QueryGradients d_q;
      if constexpr (kOrder & 2) {
        issue_query_gradient(d_q);
        issue_gradient(d_k_, d_scores, shared_.q[q_at_.stage()]);
        ptx::wgmma_wait<1>();
        if constexpr (kForValues) release_d_out(weights);
        send(d_q);
        ptx::wgmma_wait<0>();
        release_q(d_scores);
      } else {
        issue_gradient(d_k_, d_scores, shared_.q[q_at_.stage()]);
        issue_query_gradient(d_q);
        ptx::wgmma_wait<1>();
        if constexpr (kForValues) release_d_out(weights);
        release_q(d_scores);
        ptx::wgmma_wait<0>();
        send(d_q);
      }
    } else {
      ptx::wgmma_wait<0>();
      release_d_out(weights);
      shared_.q_pipeline.release(q_at_);
    }
    q_at_.advance();
    d_out_at_.advance();
    step_at_.advance();
  }

  ONCHIP_INLINE void release_d_out(PackedScores& weights) {
    ptx::pin(weights);
    ptx::pin(d_v_);
    shared_.d_out_pipeline.release(d_out_at_);
  }

  ONCHIP_INLINE void release_q(PackedScores& d_scores) {
    ptx::pin(d_scores);
    ptx::pin(d_k_);
    shared_.q_pipeline.release(q_at_);
  }

  // S = K Q^T, or dP = V dO^T.
  template <int kWidth, typename Kept, typename Streamed>
  ONCHIP_INLINE void issue_first(Scores& result, const u32* fragment, const Kept& kept, const Streamed& streamed) const {
    ptx::wgmma_fence();
    if constexpr (kInRegisters) {
      multiply_by_transpose<kDtype, kWidth>(result, fragment, streamed.operand());
    } else {
      multiply_by_transpose<kDtype, kWidth>(result, kept.operand().from_row(group_ * kWarpgroupRows), streamed.operand());
    }
    ptx::wgmma_commit();
  }

  // dV += P dO, or dK += dS Q.
  template <int kCount, typename Streamed>
  static ONCHIP_INLINE void issue_gradient(float (&sum)[kCount], PackedScores& left, const Streamed& right) {
    ptx::pin(sum);
    ptx::pin(left);
    ptx::wgmma_fence();
    multiply<kDtype>(sum, left, right.operand(), true);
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
    }
    ptx::wgmma_commit();
  }

  ONCHIP_INLINE void send(QueryGradients& d_q) {
    Outbox& outbox = shared_.outboxes[step_at_.stage()];
    const int lane = ptx::lane();
    const int first_pair = first_own_row() / 2 + lane % 4;
    const int quad = warp_ % 4 * 8 + (lane / 4 ^ QuerySums::swizzle(lane));
    outbox.ready.wait(step_at_.parity());
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      ptx::pin(d_q[i]);
      if (kSlabs == 3 && own_slab(i) == kSlabs) continue;
      const int offset = first_pair * kPairBytes + own_slab(i) * QuerySums::kSlabBytes + quad * 16;
      if constexpr (kSumBuffers > 0) {
        const u32 to = ptx::shared_address(&shared_.d_q[sum_buffer(step_at_)]) + offset;
#pragma unroll
        for (int n = 0; n < kOwnRows / 2; n += 4) ptx::store_shared_floats(to + n * kPairBytes, d_q[i] + n);
      } else {
        char* const to = outbox.pairs + offset;
        const int skipped = outbox.first_pair - first_pair;
        const bool add = outbox.add;
#pragma unroll
        for (int n = 0; n < kOwnRows / 2; n += 4) {
          ptx::put_quad(to + n * kPairBytes, d_q[i] + n, add && n >= skipped, !add && n >= skipped);
        }
      }
    }
    if constexpr (kSumBuffers > 0) ptx::publish_shared_writes();
    __syncwarp();
    outbox.written.arrive_as_warp();
  }

  ONCHIP_INLINE void finish_tile(const BackwardTile& tile) {
    constexpr bool kOwnStaging = kConfig.tiling.own_staging;
    shared_.k_pipeline.release(tile_at_);
    if constexpr (kForKeys && kOwnStaging) shared_.v_pipeline.release(tile_at_);
    if constexpr (kForValues) {
      store<kConfig.v_dim>(tile, d_v_, kConfig.score.dropout ? params_.dropout.kept_scale : 1.F, params_.d_v, params_.d_v_split_stride);
    }
    if constexpr (kForKeys) store<kConfig.head_dim>(tile, d_k_, params_.scale, params_.d_k, params_.d_k_split_stride);
    if constexpr (!kOwnStaging) {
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
    store_rows<kDtype, kDim, kConfig.aligned_out, false>(sum, {factor, factor}, to, params_.accumulate, staging(), [&](int row) {
      return RowPlace{first + row * (to.token_stride * bytes), first_key + row >= 0};
    });
  }

  // Only this warp reads its 16 rows of V.
  ONCHIP_INLINE Staging& staging() {
    if constexpr (kConfig.tiling.own_staging) {
      return shared_.staging[warp_];
    } else {
      return reinterpret_cast<Staging*>(&shared_.v[0])[warp_];
    }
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

  u32 keys_[kDepth / 4];
  u32 values_[kColumns / 4];
  float d_k_[kDepth / 2];
  float d_v_[kColumns / 2];
};

}  // namespace onchip
