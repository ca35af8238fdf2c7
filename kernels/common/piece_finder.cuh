// Finds the piece of a packed batch that holds a tile. Tile numbers only grow, so a warp keeps a window on 32 pieces
// and slides it forward: no kernel has to run first to list the tiles.
#pragma once

#include "common/work_grid.h"
#include "ptx/control.cuh"

namespace onchip {

class PieceFinder {
 public:
  // Returns false past the last tile.
  ONCHIP_INLINE bool find(const WorkGrid& grid, int tile) {
    while (tile >= tiles_seen()) {
      if (next_piece_ >= grid.sequences.pieces()) return false;
      slide(grid);
    }
    const int owner = __popc(__ballot_sync(ptx::kAllLanes, end_ <= tile));
    piece = next_piece_ - 32 + owner;
    first_tile = __shfl_sync(ptx::kAllLanes, begin_, owner);
    return true;
  }

  ONCHIP_INLINE int tiles_seen() const { return __shfl_sync(ptx::kAllLanes, end_, 31); }

  int piece = 0;
  int first_tile = 0;

 private:
  ONCHIP_INLINE void slide(const WorkGrid& grid) {
    const int own = grid.tiles_of_piece(next_piece_ + ptx::lane());
    // Saturates, since offsets that fall can count the same tokens many times over.
    constexpr u32 kMost = 1U << 30;
    const u32 sum = ptx::inclusive_scan<u32>(own, [](u32 a, u32 b) { return min(a + b, u32{kMost}); });
    end_ = min(tiles_seen() + sum, kMost);
    begin_ = end_ - own;
    next_piece_ += 32;
  }

  int next_piece_ = 0;
  int begin_ = 0;  // the tiles of this lane's piece
  int end_ = 0;
};

}  // namespace onchip
