// The order in which blocks take tiles.
#pragma once

#include "common/portable.h"

namespace onchip {

// Work is a grid of tracks (a head of a sequence, say) by ranks (its tiles, the dearest first). Tracks are taken a
// section at a time, so that what they stream stays in L2, and within a section rank by rank. The last section may be
// wider: the more cheap tiles come last, the closer together the multiprocessors finish.
struct WorkOrder {
  struct Item {
    int track, rank;
  };

  int tracks = 0;
  int ranks = 0;
  int section = 1;       // tracks in a section
  int last_section = 0;  // at most `tracks`

  [[nodiscard]] ONCHIP_CONSTEXPR int size() const { return tracks * ranks; }

  [[nodiscard]] ONCHIP_CONSTEXPR Item at(int index) const {
    const int before_last = tracks - last_section;
    int first = before_last;
    int width = last_section;
    if (index < before_last * ranks) {
      first = quotient(index, section * ranks) * section;
      width = lesser(section, before_last - first);
    }
    const int rest = index - first * ranks;
    const int rank = quotient(rest, width);
    return {first + rest - rank * width, rank};
  }

 private:
  // Unsigned division is the shorter routine on a GPU.
  static ONCHIP_CONSTEXPR int quotient(int x, int y) {
    return static_cast<int>(static_cast<u32>(x) / static_cast<u32>(y));
  }
};

// A counter in the workspace from which blocks draw tiles; see scheduler.cuh.
struct Tickets {
  struct Counter {
    u64 stamp;
    u32 drawn;
  };

  Counter* counter = nullptr;
  u64 stamp = 0;  // random, and new for every launch
};

}  // namespace onchip
