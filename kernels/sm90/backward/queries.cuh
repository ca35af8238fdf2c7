// Computes dQ and stages it for the senders. It sums over the keys of both consumers, who share dS in shared memory.
#pragma once

#include "sm90/backward/centring.cuh"

namespace onchip {

using QuerySlab = float[kRows / 2];

// dQ^T = K^T dS^T.
ONCHIP_INLINE void issue_queries(QuerySlab& d_q, const BackwardShared& shared, bool centred, Cursor<2> step, int slab) {
  ptx::wgmma_fence();
  multiply_transposes<kDtype, kKeys>(d_q, keys_for_queries(shared, centred).from_slab(slab),
                                     shared.d_scores[step.stage()].operand<kHalves>());
  ptx::wgmma_commit();
}

// Where a lane's first quad lies in a slab of QuerySums. Its others follow four pairs apart.
ONCHIP_INLINE int first_quad(int warp, int lane) {
  return lane % 4 * QuerySums::kPairBytes + (warp % 4 * 8 + (lane / 4 ^ QuerySums::swizzle(lane))) * 16;
}

ONCHIP_INLINE void stage_queries(const QuerySlab& d_q, u32 to) {
#pragma unroll
  for (int n = 0; n < kRows / 2; n += 4) ptx::store_shared_floats(to + n * QuerySums::kPairBytes, d_q + n);
}

// The warpgroup that does nothing else. The consumers run ahead of it, and out of step with each other.
class QueryWarpgroup {
 public:
  ONCHIP_INLINE QueryWarpgroup(BackwardShared& shared, const BackwardParams& params)
      : shared_(shared), params_(params), warp_(ptx::uniform(threadIdx.x / 32 % 4)) {}

  ONCHIP_INLINE void run() {
    for (TilePlace place;; place.advance(), tile_at_.advance()) {
      const BackwardTile& tile = shared_.tiles.wait(place);
      if (ptx::uniform(tile.stride) == 0) return;
      int left = ptx::uniform(tile.blocks) * params_.work.tile_heads;
      shared_.k_pipeline.wait(tile_at_);
      const bool centred = kCentres && ptx::uniform(tile.centred) != 0;
      if (left == 0) shared_.k_pipeline.release(tile_at_);
#pragma unroll 1
      for (; left > 0; --left) step(centred, left == 1);
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
  }

 private:
  ONCHIP_INLINE void step(bool centred, bool ends_tile) {
    Outbox& outbox = shared_.outboxes[at_.stage()];
    shared_.d_scores_pipeline.wait(at_);
    if constexpr (kSumsRows) {
      if (centred) sum_rows(shared_, at_, warp_);
    }
    Outbox::Target target;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      QuerySlab d_q;
      issue_queries(d_q, shared_, centred, at_, slab);
      if (slab < Outbox::kPieces) outbox.ready[slab].wait(at_.parity());
      if (kSumBuffers == 0 && slab == 0) target = outbox.target;
      ptx::wgmma_wait<0>();
      ptx::pin(d_q);
      if (slab == kSlabs - 1) {
        shared_.d_scores_pipeline.release(at_);
        if (ends_tile) shared_.k_pipeline.release(tile_at_);
      }
      if constexpr (kSumBuffers == 0) {
        add_to_sums(d_q, target, slab);
        if (slab == kSlabs - 1) outbox.hand_over(0);
      } else {
        stage_queries(d_q, sum_slab(shared_, at_, slab) + first_quad(warp_, ptx::lane_here()));
        outbox.hand_over(slab);
      }
    }
    at_.advance();
  }

  ONCHIP_INLINE void add_to_sums(const QuerySlab& d_q, const Outbox::Target& target, int slab) const {
    char* const to = target.pairs + slab * params_.d_q.slab_bytes() + first_quad(warp_, ptx::lane());
    const auto put = [&](bool add, int skipped) {
#pragma unroll
      for (int n = 0; n < kRows / 2; n += 4) {
        ptx::put_quad(to + n * QuerySums::kPairBytes, d_q + n, add && n >= skipped, !add && n >= skipped);
      }
    };
    // The usual case has its own code, because a predicated reduction compiles to a branch.
    if (target.add && target.first_pair == 0) return put(true, 0);
    put(target.add, target.first_pair - ptx::lane() % 4);
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  const int warp_;
  Cursor<1> tile_at_;
  Cursor<2> at_;
};

}  // namespace onchip
