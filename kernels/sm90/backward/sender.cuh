// The backward kernel's senders add each step's dQ to the sums in global memory. There are two, taking steps in turn,
// because a send can take as long as a step.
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

ONCHIP_INLINE void wait_for_count(const u32* counter, u32 count) {
  while (ptx::load_acquire(counter) < count) {
  }
}

// Under a mask the tile of the first keys may reach a block long after the others, so whoever comes first claims it.
// The counter then goes from 0 to 1, and to 2 once the part is stored. Returns whether another tile was first.
// wait_until_sure() returns once nothing can hold this step up, so that those who wait for it cannot deadlock.
template <typename Wait>
ONCHIP_INLINE bool lost_claim(u32* announced, Wait wait_until_sure) {
  if (ptx::load_acquire(announced) >= 2) return true;
  wait_until_sure();
  if (ptx::max_acquire(announced, 1) == 0) return false;
  wait_for_count(announced, 2);
  return true;
}

ONCHIP_INLINE void send_step(BackwardShared& shared, const BackwardParams& params, const BackwardTile& tile, int block,
                             int head, Cursor<kSenders> at) {
  const BackwardWork& work = params.work;
  const Sequences& sequences = work.grid.sequences;
  u32* const announced = params.d_q.turns + params.d_q.first_turn<kRows>(sequences, tile.sequence, head) + block;
  Outbox& outbox = shared.outboxes[at.stage()];
  bool adds;
  if (kMasked && !params.deterministic) {
    adds = lost_claim(announced, [&] {
      // Consumers without a buffer cannot write before they know the outcome, so the previous step has to do.
      if constexpr (kSumBuffers == 0) shared.outboxes[1 - at.stage()].written.wait(at.parity() ^ (at.stage() == 0));
      if constexpr (kSumBuffers > 0) outbox.written.wait(at.parity());
    });
  } else {
    const int turn = kMasked ? ListedBackwardWork{work, params.masks.lists}.turn(tile, block) : work.turn(tile, block);
    adds = turn > 0;
    if (adds) wait_for_count(announced, params.deterministic ? turn : 1);
  }

  char* const pairs =
      params.d_q.pairs + (params.d_q.end_pair(sequences, tile.sequence, head) - (block + 1) * (kRows / 2)) * kPairBytes;
  const int first_pair = max(-work.first_row(tile.sequence.lengths, block), 0) / 2;
  const bool announces = params.deterministic || !adds;
  if constexpr (kSumBuffers == 0) {
    outbox.target = {pairs, first_pair, adds};
    outbox.ready.arrive();
    outbox.written.wait(at.parity());
  } else {
    const int skipped = first_pair * kPairBytes;
    ptx::fence_global_copies();
    outbox.written.wait(at.parity());
    ptx::publish_shared_writes();  // for the consumers, who would stall until their stores had drained
    ptx::send_floats(pairs + skipped, ptx::shared_address(&shared.d_q[sum_buffer(at)]) + skipped, kSumBytes - skipped,
                     adds);
    ptx::wait_until_read();
    shared.outboxes[(at.stage() + kSumBuffers) % kSenders].ready.arrive();
    if (announces) wait_until_sent();
  }
  if (announces) ptx::increment_release(announced);
}

// One thread of each sender warp.
ONCHIP_INLINE void send_query_gradients(BackwardShared& shared, const BackwardParams& params, int sender) {
  if (sender < kSumBuffers) shared.outboxes[sender].ready.arrive();
  Cursor<kSenders> at;
  Cursor<1> tile_at;
  // A tile's arrival is reported after the next send, since the wait for it would hold up a short tile.
  u32* unreported = nullptr;
  const auto report = [&] {
    if (unreported == nullptr) return;
    wait_until_sent();
    ptx::increment_release(unreported);
    unreported = nullptr;
  };
  for (TilePlace place;; place.advance(), tile_at.advance()) {
    const BackwardTile& tile = shared.tiles.wait(place);
    if (!tile.live) return report();
    shared.k_pipeline.wait(tile_at);
    shared.k_pipeline.release_alone(tile_at);
    for_each_step(tile, params.work, [&](int block, int head, ListedBlock) {
      if (at.stage() == sender) {
        send_step(shared, params, tile, block, head, at);
        report();
      }
      at.advance();
    });
    report();
    // Keys outside every sequence of a packed batch have no queries, and no counter.
    if (tile.sequence.lengths.queries > 0) unreported = params.d_q.arrivals(tile.sequence, tile.kv_head);
  }
}

}  // namespace onchip
