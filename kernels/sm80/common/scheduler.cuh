// The tile scheduler: the first warp of a CTA finds the next tile while the others wait.
#pragma once

#include "common/piece_finder.cuh"

namespace onchip::sm80 {

// Lives in shared memory, since the main loops need every register. The whole CTA calls its methods.
template <typename Tile>
class Scheduler {
 public:
  ONCHIP_INLINE void init() {
    if (threadIdx.x < 32) finders_[threadIdx.x] = {};
    if (threadIdx.x == 0) drawn_ = 0;
  }

  // One thread calls draw(n) for the number of the CTA's n-th tile, which must grow with n, and then describe(tile,
  // item). Returns false past the last tile. Once it returns, no warp uses the previous tile's shared memory.
  template <typename Draw, typename Describe>
  ONCHIP_INLINE bool advance(const WorkGrid& grid, Draw draw, Describe describe) {
    __syncthreads();
    if (const u32 thread = ptx::thread_here(); thread < 32) {
      const int index = ptx::uniform(thread == 0 ? draw(drawn_++) : 0);
      PieceFinder finder = finders_[thread];
      const bool found = grid.sequences.packed() ? finder.find(grid, index) : index < grid.order.size();
      finders_[thread] = finder;
      if (thread == 0) {
        found_ = found;
        if (found) describe(tile_, grid.item(finder.piece, index - finder.first_tile));
      }
    }
    __syncthreads();
    return found_;
  }

  ONCHIP_INLINE const Tile& tile() const { return tile_; }

 private:
  Tile tile_;
  PieceFinder finders_[32];
  int drawn_;
  bool found_;
};

}  // namespace onchip::sm80
