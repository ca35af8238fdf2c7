// The backward kernel's two senders see to it that each step's dQ is added to the sums in global memory.
//
// The first tile to visit a block stores and the rest add, so they wait for it. Under `deterministic` each also waits
// for the one before it. A tile only ever waits for tiles with lower tickets, or for one that has nothing to wait for.
#pragma once

#include "sm90/backward/shared.cuh"

namespace onchip {

ONCHIP_INLINE void wait_until_sent() {
  if constexpr (kSumBuffers == 0) return;
  ptx::wait_until_written();
  ptx::fence_global_copies();
}

// One step's part in the sums of a block.
class BlockVisit {
 public:
  ONCHIP_INLINE BlockVisit(const BackwardParams& params, const BackwardTile& tile, int block, int head)
      : params_(params),
        tile_(tile),
        block_(block),
        head_(head),
        announced_(params.d_q.turns + params.d_q.first_turn<kRows>(params.work.grid.sequences, tile.sequence, head) +
                   block) {}

  // wait_until_sure() returns once nothing else can hold this step up.
  template <typename Wait>
  ONCHIP_INLINE Outbox::Target wait_for_turn(Wait wait_until_sure) const {
    const BackwardWork& work = params_.work;
    const QuerySums& sums = params_.d_q;
    bool adds;
    if (kMasked && !params_.deterministic) {
      adds = lost_claim(wait_until_sure);
    } else {
      const int turn =
          kMasked ? ListedBackwardWork<>{work, params_.masks.lists}.turn(tile_, block_) : work.turn(tile_, block_);
      adds = turn > 0;
      if (adds) wait_for_count(params_.deterministic ? turn : 1);
    }
    const i64 pair = QuerySums::end_pair(work.grid.sequences, tile_.sequence) - (block_ + 1) * (kRows / 2);
    return {sums.first_slab(head_, kSlabs) + pair * QuerySums::kPairBytes,
            max(-work.first_row(tile_.sequence.lengths, block_), 0) / 2, adds,
            sums.row_sums + (announced_ - sums.turns) * kRows};
  }

  ONCHIP_INLINE void announce(bool added) const {
    if (added && !params_.deterministic) return;
    wait_until_sent();
    ptx::increment_release(announced_);
  }

 private:
  ONCHIP_INLINE void wait_for_count(u32 count) const {
    while (ptx::load_acquire(announced_) < count) {
    }
  }

  // Under a mask the tile of the first keys may reach a block long after the others, so whoever comes first claims it.
  // The counter then goes from 0 to 1, and to 2 once the part is stored. Returns whether another tile was first.
  template <typename Wait>
  ONCHIP_INLINE bool lost_claim(Wait wait_until_sure) const {
    if (ptx::load_acquire(announced_) >= 2) return true;
    wait_until_sure();  // so that those who wait for the claim cannot deadlock
    if (ptx::max_acquire(announced_, 1) == 0) return false;
    wait_for_count(2);
    return true;
  }

  const BackwardParams& params_;
  const BackwardTile& tile_;
  const int block_, head_;
  u32* const announced_;
};

// Frees the pieces from this one on, each once it has been read.
template <int kPiece = 0>
ONCHIP_INLINE void free_pieces(Outbox& next) {
  ptx::wait_until_read<Outbox::kPieces - 1 - kPiece>();
  next.ready[kPiece].arrive();
  if constexpr (kPiece + 1 < Outbox::kPieces) free_pieces<kPiece + 1>(next);
}

// From a buffer. The senders take steps in turn, because a send can take as long as a step.
ONCHIP_INLINE void send_step(BackwardShared& shared, const QuerySums& sums, const BlockVisit& visit, bool centred,
                             Cursor<kSenders> at) {
  Outbox& outbox = shared.outboxes[at.stage()];
  Outbox& next = shared.outboxes[(at.stage() + kSumBuffers) % kSenders];
  const Outbox::Target to = visit.wait_for_turn([&] { outbox.written[0].wait(at.parity()); });
  const int skipped = to.first_pair * QuerySums::kPairBytes;
  ptx::fence_global_copies();
#pragma unroll 1
  for (int piece = 0; piece < Outbox::kPieces; ++piece) {
    outbox.written[piece].wait(at.parity());
    ptx::publish_shared_writes();  // for the writers, who would stall until their stores had drained
#pragma unroll
    for (int slab = piece; slab < piece + kSlabs / Outbox::kPieces; ++slab) {
      ptx::send_floats(to.pairs + slab * sums.slab_bytes() + skipped, sum_slab(shared, at, slab) + skipped,
                       kSumSlabBytes - skipped, to.add);
    }
    if (kSumsRows && centred && piece == 0) {
      ptx::send_floats(to.row_sums, ptx::shared_address(shared.row_sums[0].of_step[at.stage()]), kRows * sizeof(float),
                       to.add);
    }
    ptx::commit_sends();
  }
  free_pieces(next);
  visit.announce(to.add);
}

// Without a buffer, the first sender waits for each step's turn and the second announces it. Both queue behind the
// reductions, and one thread could not do them in the time of a step.
ONCHIP_INLINE void open_step(BackwardShared& shared, const BlockVisit& visit, Cursor<kSenders> at) {
  Outbox& outbox = shared.outboxes[at.stage()];
  const Outbox::Target to = visit.wait_for_turn([&] {
    // Nothing is written before the outcome is known, so the previous step has to do.
    shared.outboxes[1 - at.stage()].seen.wait(at.parity() ^ (at.stage() == 0));
  });
  outbox.seen.wait(at.parity() ^ 1);
  outbox.target = to;
  outbox.ready[0].arrive();
}

ONCHIP_INLINE void close_step(BackwardShared& shared, const BlockVisit& visit, Cursor<kSenders> at) {
  Outbox& outbox = shared.outboxes[at.stage()];
  outbox.written[0].wait(at.parity());
  const bool added = outbox.target.add;
  outbox.seen.arrive();
  visit.announce(added);
}

// One thread of each sender warp.
ONCHIP_INLINE void send_query_gradients(BackwardShared& shared, const BackwardParams& params, int sender) {
  for (auto& barrier : shared.outboxes[sender].ready) {
    if (sender < kSumBuffers) barrier.arrive();
  }
  Cursor<kSenders> at;
  Cursor<1> tile_at;
  // A tile's arrival is reported after the next send, since the wait for it would hold up a short tile.
  int unreported = -1;
  const auto report = [&] {
    if (unreported < 0) return;
    wait_until_sent();
    ptx::increment_release(params.d_q.arrived + unreported);
    unreported = -1;
  };
  for (TilePlace place;; place.advance(), tile_at.advance()) {
    const BackwardTile& tile = shared.tiles.wait(place);
    if (tile.stride == 0) return report();
    shared.k_pipeline.wait(tile_at);
    shared.k_pipeline.release_alone(tile_at);
    for_each_step(tile, params, [&](int block, int head, ListedBlock) {
      if (kSumBuffers == 0 || at.stage() == sender) {
        const BlockVisit visit(params, tile, block, own_part_of(head));
        if constexpr (kSumBuffers > 0) send_step(shared, params.d_q, visit, tile.centred != 0, at);
        if constexpr (kSumBuffers == 0) sender == 0 ? open_step(shared, visit, at) : close_step(shared, visit, at);
        report();
      }
      at.advance();
    });
    report();
    // Keys outside every sequence of a packed batch have no queries, and no counter.
    if (tile.sequence.lengths.queries > 0) unreported = params.d_q.counter_of(tile.sequence, tile.kv_head);
  }
}

}  // namespace onchip
