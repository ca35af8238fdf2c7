// The backward kernel's senders add each step's dQ to the sums in global memory. There are two, taking steps in turn,
// because a send can take as long as a step.
//
// The first tile to visit a block stores and the rest add, so they wait for it. Under `deterministic` each also waits
// for the one before it. A tile only ever waits for tiles with lower tickets.
#pragma once

#include "sm90/backward/shared.cuh"

namespace onchip {

ONCHIP_INLINE void send_step(BackwardShared& shared, const BackwardParams& params, const BackwardTile& tile, int block,
                             int head, Cursor<kSenders> at) {
  const BackwardWork& work = params.work;
  const Sequences& sequences = work.grid.sequences;
  u32* const announced = params.d_q.turns + params.d_q.first_turn<kRows>(sequences, tile.sequence, head) + block;
  const int turn = kMasked ? ListedBackwardWork{work, params.masks.lists}.turn(tile, block) : work.turn(tile, block);
  const u32 awaited = params.deterministic ? turn : min(turn, 1);
  if (awaited > 0) {
    while (ptx::load_acquire(announced) < awaited) {
    }
  }

  char* const pairs =
      params.d_q.pairs + (params.d_q.end_pair(sequences, tile.sequence, head) - (block + 1) * (kRows / 2)) * kPairBytes;
  const int first_pair = max(-work.first_row(tile.sequence.lengths, block), 0) / 2;
  const bool announces = params.deterministic || turn == 0;
  Outbox& outbox = shared.outboxes[at.stage()];
  if constexpr (kSumBuffers == 0) {
    outbox.target = {pairs, first_pair, turn > 0};
    outbox.ready.arrive();
    outbox.written.wait(at.parity());
  } else {
    const int skipped = first_pair * kPairBytes;
    ptx::fence_global_copies();
    outbox.written.wait(at.parity());
    ptx::publish_shared_writes();  // for the consumers, who would stall until their stores had drained
    ptx::send_floats(pairs + skipped, ptx::shared_address(&shared.d_q[sum_buffer(at)]) + skipped, kSumBytes - skipped,
                     turn > 0);
    ptx::wait_until_read();
    shared.outboxes[(at.stage() + kSumBuffers) % kSenders].ready.arrive();
    if (announces) {
      ptx::wait_until_written();
      ptx::fence_global_copies();
    }
  }
  if (announces) ptx::increment_release(announced);
}

// One thread of each sender warp.
ONCHIP_INLINE void send_query_gradients(BackwardShared& shared, const BackwardParams& params, int sender) {
  if (sender < kSumBuffers) shared.outboxes[sender].ready.arrive();
  Cursor<kSenders> at;
  Cursor<1> tile_at;
  for (TilePlace place;; place.advance(), tile_at.advance()) {
    const BackwardTile& tile = shared.tiles.wait(place);
    if (!tile.live) return ptx::wait_until_written();
    shared.k_pipeline.wait(tile_at);
    shared.k_pipeline.release_alone(tile_at);
    for_each_step(tile, params.work, [&](int block, int head, ListedBlock) {
      if (at.stage() == sender) send_step(shared, params, tile, block, head, at);
      at.advance();
    });
  }
}

}  // namespace onchip
