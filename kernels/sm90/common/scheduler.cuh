// The tile scheduler: one warp of each persistent CTA finds the next tile and tells the other warps.
#pragma once

#include "common/piece_finder.cuh"
#include "ptx/global.cuh"
#include "sm90/common/halves.cuh"
#include "sm90/common/pipeline.cuh"

namespace onchip {

// Lives in shared memory. The scheduler posts one tile for each request, and the loader that requests is never more
// than its few stages ahead of the slowest reader, so slots need no barrier to free them.
template <typename Tile, int kHalves, int kTiles = 8>
class TileQueue : public TicketRelay<kHalves> {
 public:
  static constexpr int kSlots = kTiles;
  using Place = Cursor<kSlots>;

  ONCHIP_INLINE void init() {
    for (auto& barrier : posted_) barrier.init(1);
    requested_.init(1);
    TicketRelay<kHalves>::init();
  }

  ONCHIP_INLINE Tile& slot(Place at) { return tiles_[at.stage()]; }
  ONCHIP_INLINE void post(Place at) { posted_[at.stage()].arrive(); }
  ONCHIP_INLINE void request_next() { requested_.arrive(); }
  ONCHIP_INLINE void wait_for_request(Place last_posted) { requested_.wait(last_posted.stage() % 2); }

  ONCHIP_INLINE const Tile& wait(Place at) {
    posted_[at.stage()].wait(at.parity());
    return slot(at);
  }

 private:
  Tile tiles_[kSlots];
  ptx::Barrier posted_[kSlots];  // the scheduler arrives; every other warp waits
  ptx::Barrier requested_;       // one loader arrives, near the end of its tile; the scheduler waits
};

// The counter starts as garbage, which spares each call a memset. CTA 0 zeroes it and then writes the launch's stamp,
// which the others wait for. Whoever draws the last ticket wipes the stamp, so that a graph can replay the launch.
ONCHIP_INLINE void open_tickets(const Tickets& tickets) {
  ptx::wait_for_previous_kernel();
  if (blockIdx.x == 0) {
    tickets.counter->drawn = 0;
    ptx::store_release(&tickets.counter->stamp, tickets.stamp);
  } else {
    while (ptx::load_acquire(&tickets.counter->stamp) != tickets.stamp) {
    }
  }
}

// The scheduler warp. A CTA, or a cluster of two halves, draws a ticket after each tile. A zeroed tile tells it to
// stop.
//
// Without kChained, a CTA starts on the tile of its own number. With it, tiles may wait for earlier ones, which must
// then never belong to a CTA that has yet to start. So the first tile is drawn too, from a counter zeroed beforehand.
template <bool kChained, typename Tile, int kHalves, int kTiles, typename Work>
ONCHIP_INLINE void schedule(TileQueue<Tile, kHalves, kTiles>& queue, const Work& work, const Tickets& tickets) {
  const WorkGrid& grid = work.grid;
  bool packed = grid.sequences.packed();
  if constexpr (requires { Work::kMayBePacked; }) packed &= Work::kMayBePacked;
  const bool leader = ptx::lane() == 0;
  const u32 worker = blockIdx.x / kHalves, workers = gridDim.x / kHalves;
  const bool draws = blockIdx.x % kHalves == 0;
  const auto draw = [&] {
    return queue.next_ticket([&] { return (kChained ? 0 : workers) + atomicAdd(&tickets.counter->drawn, 1); });
  };
  Cursor<kTiles> place;
  PieceFinder finder;
  int index = worker;
  if (!kChained && packed) ptx::wait_for_previous_kernel();
  if (kChained && leader) index = draw();
  for (;; place.advance()) {
    __syncwarp();  // or ptxas adds a shuffle for diverged warps, which may not wait for the ticket's load
    index = __shfl_sync(ptx::kAllLanes, index, 0);
    if (packed ? !finder.find(grid, index) : index >= grid.order.size()) break;
    if (leader) {
      work.describe(queue.slot(place), grid.item(finder.piece, index - finder.first_tile));
      queue.post(place);
      if (!kChained && draws && index == worker) open_tickets(tickets);
      queue.wait_for_request(place);
      index = draw();
    }
  }
  const int tiles = packed ? finder.tiles_seen() : grid.order.size();
  if (leader) {
    queue.slot(place) = Tile{};
    queue.post(place);
    if (!kChained && draws && tiles > 0 && index == workers + tiles - 1) tickets.counter->stamp = 0;
  }
}

}  // namespace onchip
