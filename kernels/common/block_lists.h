// Block sparsity. Under a mask, list_blocks first lists for each tile the blocks in which something is kept. Every warp
// of the attention kernel then walks that list.
#pragma once

#include "common/work_grid.h"

namespace onchip {

struct ListedBlock {
  int code = 0;

  static ONCHIP_CONSTEXPR ListedBlock of(int id, bool partial) { return {2 * id + (partial ? 1 : 0)}; }

  // The first key of a forward block, or the number of a backward one.
  [[nodiscard]] ONCHIP_CONSTEXPR int id() const { return code >> 1; }
  // Whether the mask may hide some of it.
  [[nodiscard]] ONCHIP_CONSTEXPR bool partial() const { return (code & 1) != 0; }
};

// Followed in memory by its blocks.
struct BlockList {
  int size;
  int rank;  // of the forward tile that runs in this one's place, so that the longest go first (LPT)

  [[nodiscard]] ONCHIP_INLINE ListedBlock* blocks() { return reinterpret_cast<ListedBlock*>(this + 1); }
};

// A line is the tiles of one track (see WorkOrder) of one sequence. Lines over which the mask is broadcast share their
// lists.
struct BlockLists {
  int* words = nullptr;
  int capacity = 0;  // blocks in a list
  bool with_turns = false;
  int sequences = 0;
  Divisor tracks{1};
  Divisor ranks{1};

  [[nodiscard]] ONCHIP_CONSTEXPR int lines() const { return sequences * tracks.value(); }
  [[nodiscard]] ONCHIP_CONSTEXPR int count() const { return lines() * ranks.value(); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 bytes() const { return count() * stride() * 4; }

  // The split is the fastest-changing part of a track's number, so the remainder keeps it.
  [[nodiscard]] ONCHIP_CONSTEXPR int line_of(const WorkItem& item) const {
    return min(item.sequence.index, sequences - 1) * tracks.value() + tracks.remainder(item.track);
  }

  // One of the tiles that share a list.
  [[nodiscard]] ONCHIP_INLINE WorkItem item(const Sequences& all, int line, int rank) const {
    return {all.unpacked(tracks.floor(line)), tracks.remainder(line), rank};
  }

  [[nodiscard]] ONCHIP_INLINE BlockList& list(int line, int rank) const {
    return *reinterpret_cast<BlockList*>(words + (line * ranks.value() + rank) * stride());
  }

  // Only backward lists have this. For each block of the split, listed or not: how many tiles of earlier keys visit it.
  [[nodiscard]] ONCHIP_INLINE int* turns(ListedBlock* blocks) const {
    return reinterpret_cast<int*>(blocks) + capacity;
  }

 private:
  // One word is spare, for readers that run a block ahead.
  [[nodiscard]] ONCHIP_CONSTEXPR i64 stride() const { return 3 + i64{capacity} * (with_turns ? 2 : 1); }
};

}  // namespace onchip
