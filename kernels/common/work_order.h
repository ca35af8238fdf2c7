// The order in which CTAs take tiles.
#pragma once

#include "common/divisor.h"

namespace onchip {

// Work is a grid of tracks by ranks. A track is a head of a sequence, say; its ranks are its tiles, longest first
// (LPT). Tracks are taken a section at a time, so that what they stream stays in L2, and within a section rank by rank.
//
// The last section is wider, since the more short tiles come last, the closer together the SMs finish. It would not fit
// L2, so it goes in bands of ranks. Within a band a track's tiles start together and share their reads.
struct WorkOrder {
  struct Item {
    int track, rank;
  };

  int tracks = 0;
  int ranks = 0;
  int section = 1;       // tracks in a section
  int last_section = 0;  // at most `tracks`
  int band = 1;          // ranks in a band
  int sharing = 1;       // neighbouring tracks that stay together in a band; it divides the three counts of tracks

  [[nodiscard]] ONCHIP_CONSTEXPR int size() const { return tracks * ranks; }

  [[nodiscard]] ONCHIP_CONSTEXPR Item at(int index) const {
    // A patch is some tracks by some ranks, taken rank by rank.
    const int before_last = tracks - last_section;
    Item corner{0, 0};
    int end = before_last, width = section, height = ranks;
    if (index >= before_last * ranks) {
      index -= before_last * ranks;
      corner = {before_last, quotient(index, last_section * band) * band};
      index -= corner.rank * last_section;
      end = tracks;
      width = sharing;
      height = min(band, ranks - corner.rank);
    }
    const int skipped = quotient(index, width * height) * width;
    index -= skipped * height;
    corner.track += skipped;
    width = min(width, end - corner.track);
    const int rank = quotient(index, width);
    return {corner.track + index - rank * width, corner.rank + rank};
  }
};

// A counter in the workspace from which CTAs draw tiles; see scheduler.cuh.
struct Tickets {
  struct Counter {
    u64 stamp;
    u32 drawn;
  };

  Counter* counter = nullptr;
  u64 stamp = 0;  // random, and new for every launch
};

}  // namespace onchip
