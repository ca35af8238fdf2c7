// How the gradient of a bias is cut into tiles, and where that of a captured tensor is summed.
#pragma once

#include "common/divisor.h"
#include "common/visibility.h"

namespace onchip {

inline constexpr int kBiasGradientRows = 128;
inline constexpr int kBiasGradientKeys = 128;

// A tile is a block of the gradient. It visits every block of scores that adds to it, or its split's part of them.
struct BiasGradientWork {
  struct Place {
    int first_key, first_row, head, sequence, split;
  };

  // One of the two is 1.
  struct Side {
    Divisor tiles{1};
    Divisor visits{1};

    // Both numbers are mixed-radix. This removes this side's digit from each, and returns the index along this side.
    ONCHIP_CONSTEXPR int take(int& tile, int& visit) const {
      const int index = tiles.remainder(tile) + visits.remainder(visit);
      tile = tiles.floor(tile);
      visit = visits.floor(visit);
      return index;
    }
  };

  Lengths lengths;
  Side key_blocks, row_blocks, heads, sequences;
  int tiles = 0;   // of all splits
  int visits = 0;  // likewise; a split takes every `splits`-th
  int splits = 1;
  bool sums_keys = false;
  bool sums_rows = false;

  // Blocks are cut from the end, as in the other kernels.
  [[nodiscard]] ONCHIP_CONSTEXPR Place place(int tile, int visit) const {
    const int key_block = key_blocks.take(tile, visit);
    const int row_block = row_blocks.take(tile, visit);
    const int head = heads.take(tile, visit);
    const int sequence = sequences.take(tile, visit);
    return {lengths.keys - (key_block + 1) * kBiasGradientKeys, lengths.queries - (row_block + 1) * kBiasGradientRows,
            head, sequence, tile};
  }

  // Several parts go to the workspace, for the postprocess to add up. Each warp sums its own rows.
  [[nodiscard]] ONCHIP_CONSTEXPR int parts_in_split() const { return sums_rows ? kBiasGradientRows / 16 : 1; }
  [[nodiscard]] ONCHIP_CONSTEXPR int parts() const { return visits > 0 ? splits * parts_in_split() : 0; }
};

// The sums for a tensor that the score function captures, in row-major order. They start as zeros.
//
// Integers give the same sum in any order. So under `deterministic` one pass finds each element's largest term, and
// a second adds the terms in fixed point, with 30 bits for that one.
struct CapturedSums {
  enum Pass : u8 { kAddFloats, kFindLargest, kAddIntegers };

  u32* words = nullptr;  // the float32 sums, or the largest terms
  i64* integers = nullptr;
  Pass pass = kAddFloats;

  // The power of two that turns a term into its integer.
  static ONCHIP_CONSTEXPR int exponent_for(u32 largest) { return 157 - static_cast<int>(largest >> 23); }
};

}  // namespace onchip
