// The consumers' part in dQ. It sums over the keys of both warpgroups, so they exchange dS through shared memory.
#pragma once

#include "sm90/backward/scores.cuh"

namespace onchip {

class QueryGradients {
 public:
  // The warpgroups share out the slabs of dQ or, when there is only one, its rows.
  static ONCHIP_CONSTEXPR int slabs_of(int group) { return kLoneSums ? group : max((kSlabs + 1 - group) / 2, 1); }
  static constexpr int kOwnRows = kSlabs == 1 && !kLoneSums ? kRows / 2 : kRows;
  using Slab = float[kOwnRows / 2];

  ONCHIP_INLINE QueryGradients(BackwardShared& shared, int group, int warp)
      : shared_(shared), group_(group), warp_(warp) {}

  // A warpgroup that leaves dQ to the other calls these two, in place of issue(), write() and the outbox.
  ONCHIP_INLINE void wait_for_idle_buffer() { shared_.d_scores_read[at_.stage()].wait(at_.parity() ^ 1); }
  ONCHIP_INLINE void skip() { at_.advance(); }

  ONCHIP_INLINE void share(const RoundedScores& d_scores) {
    // A lone dQ, or scores that are not linear, leave no register for the address.
    const int lane = kLoneSums || !kScore.keeps_hidden() ? ptx::lane_here() : ptx::lane();
    shared_.d_scores[at_.stage()].write_transposed(d_scores, 16 * warp_, lane);
    ptx::publish_shared_writes();
    __syncwarp();
    shared_.d_scores_written[at_.stage()].arrive_as_warp();
  }

  // dQ^T = K^T dS^T, a batch for each slab.
  template <int kOwnSlabs>
  ONCHIP_INLINE void issue(Slab (&d_q)[kOwnSlabs]) {
    const auto d_scores = shared_.d_scores[at_.stage()].operand().from_row(first_own_row());
    shared_.d_scores_written[at_.stage()].wait(at_.parity());
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      multiply_transposes<kDtype, kKeys>(d_q[i], shared_.k.operand().from_slab(own_slab(i)), d_scores);
      ptx::wgmma_commit();
    }
  }

  ONCHIP_INLINE Outbox::Target open_outbox() {
    outbox().ready.wait(at_.parity());
    return kSumBuffers == 0 ? outbox().target : Outbox::Target{};
  }

  ONCHIP_INLINE void write(Slab& d_q, int i, const Outbox::Target& target) {
    if constexpr (kLoneSums) shared_.d_scores_read[at_.stage()].arrive_as_warp();
    const int lane = kScore.keeps_hidden() ? ptx::lane() : ptx::lane_here();
    const int first_pair = first_own_row() / 2 + lane % 4;
    const int quad = warp_ % 4 * 8 + (lane / 4 ^ QuerySums::swizzle(lane));
    const int offset = first_pair * kPairBytes + own_slab(i) * QuerySums::kSlabBytes + quad * 16;
    ptx::pin(d_q);
    if constexpr (kSumBuffers > 0) {
      const u32 to = ptx::shared_address(&shared_.d_q[sum_buffer(at_)]) + offset;
#pragma unroll
      for (int n = 0; n < kOwnRows / 2; n += 4) ptx::store_shared_floats(to + n * kPairBytes, d_q + n);
    } else {
      char* const to = target.pairs + offset;
      const auto put = [&](bool add, int skipped) {
#pragma unroll
        for (int n = 0; n < kOwnRows / 2; n += 4) {
          ptx::put_quad(to + n * kPairBytes, d_q + n, add && n >= skipped, !add && n >= skipped);
        }
      };
      // The usual case has its own code, because a predicated reduction compiles to a branch.
      if (target.add && target.first_pair == 0) return put(true, 0);
      put(target.add, target.first_pair - first_pair);
    }
  }

  ONCHIP_INLINE void close_outbox() {
    __syncwarp();
    outbox().written.arrive_as_warp();
    at_.advance();
  }

  // Between steps, the buffer of dS that both warpgroups have finished with.
  ONCHIP_INLINE int idle_buffer() const { return at_.stage(); }

 private:
  ONCHIP_INLINE Outbox& outbox() { return shared_.outboxes[at_.stage()]; }
  ONCHIP_INLINE int own_slab(int i) const { return kSlabs == 1 ? 0 : 2 * i + group_; }
  ONCHIP_INLINE int first_own_row() const { return kOwnRows < kRows ? group_ * kOwnRows : 0; }

  BackwardShared& shared_;
  const int group_;
  const int warp_;
  Cursor<2> at_;
};

}  // namespace onchip
