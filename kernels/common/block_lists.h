// Block sparsity. Under a mask, list_blocks first lists for each tile the blocks in which something is kept. Every warp
// of the attention kernel then walks that list.
#pragma once

#include "common/work_grid.h"

namespace onchip {

struct alignas(8) ListedBlock {
  static constexpr int kNoBits = -1;

  int code = 0;
  int bits_at = kNoBits;  // of a partial block, among the StoredBits

  static ONCHIP_CONSTEXPR ListedBlock of(int id, bool partial) { return {2 * id + (partial ? 1 : 0)}; }

  // The first key of a forward block, or the number of a backward one.
  [[nodiscard]] ONCHIP_CONSTEXPR int id() const { return code >> 1; }
  // Whether the mask may hide some of it.
  [[nodiscard]] ONCHIP_CONSTEXPR bool partial() const { return (code & 1) != 0; }
  // Whether the attention kernel must run the mask function itself.
  [[nodiscard]] ONCHIP_CONSTEXPR bool lacks_bits() const { return partial() && bits_at == kNoBits; }
};

// Followed in memory by its blocks.
struct BlockList {
  int size;
  int rank;            // of the forward tile that runs in this one's place, so that the longest go first (LPT)
  int sequence;        // in a packed batch, whose it is, or -1
  int stored : 30;     // blocks that have StoredBits
  u32 lacks_bits : 1;  // some other block is partial

  [[nodiscard]] ONCHIP_INLINE ListedBlock* blocks() { return reinterpret_cast<ListedBlock*>(this + 1); }
};

// What a mask function gives in the first partial blocks of each list. All tiles that share the list read that, and
// need not run the function. A slot has the block's number among its tile's, and then [tokens, heads, kRowWords].
struct StoredBits {
  static constexpr int kRowWords = 4;

  u32* words = nullptr;
  int slots = 0;  // of a list
  int tokens = 0;
  int heads = 1;  // of a tile, or 1 if the mask is the same for all

  [[nodiscard]] ONCHIP_CONSTEXPR i64 slot_words() const { return (1 + i64{tokens} * heads) * kRowWords; }
  [[nodiscard]] ONCHIP_CONSTEXPR int slot_at(int list, int slot) const {
    return static_cast<int>((i64{list} * slots + slot) * slot_words());
  }

  // Both count from the block's first.
  [[nodiscard]] ONCHIP_INLINE u32* row(int slot_at, int token, int head) const {
    return words + slot_at + (1 + min(token, tokens - 1) * heads + min(head, heads - 1)) * kRowWords;
  }
};

// A line is the tiles of one track (see WorkOrder) of one sequence. Lines over which the mask is broadcast share their
// lists. A packed batch counts as one sequence, whose ranks are numbered as in Sequences::owner_of.
struct BlockLists {
  int* words = nullptr;
  // The blocks in a list. Under a mask function a longer one goes on, unwritten, with partial blocks in a row.
  int capacity = 0;
  bool with_turns = false;
  int sequences = 0;
  Divisor tracks{1};
  Divisor ranks{1};
  StoredBits bits = {};

  [[nodiscard]] ONCHIP_CONSTEXPR int lines() const { return sequences * tracks.value(); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 count() const { return i64{lines()} * ranks.value(); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 list_bytes() const { return count() * stride() * 4; }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 bytes() const {
    return list_bytes() + count() * bits.slots * bits.slot_words() * 4;
  }

  // The split is the fastest-changing part of a track's number, so the remainder keeps it.
  [[nodiscard]] ONCHIP_CONSTEXPR int line_of(const WorkItem& item) const {
    return min(item.sequence.index, sequences - 1) * tracks.value() + tracks.remainder(item.track);
  }

  // One of the tiles that share a list.
  [[nodiscard]] ONCHIP_INLINE WorkItem item(const Sequences& all, int line, int rank) const {
    return {all.unpacked(tracks.floor(line)), tracks.remainder(line), rank};
  }

  [[nodiscard]] ONCHIP_INLINE BlockList& list(int line, int rank) const {
    return *reinterpret_cast<BlockList*>(words + (i64{line} * ranks.value() + rank) * stride());
  }

  // In a packed batch, what a sequence's rank 0 is among all.
  static ONCHIP_CONSTEXPR int first_rank(const WorkGrid& grid, const Sequence& sequence) {
    return grid.tile_tokens.floor(grid.keeps_keys ? sequence.kv_origin : sequence.q_origin) + sequence.index;
  }

  // Null for tokens outside every sequence, and for some sequences if any offsets are out of range.
  [[nodiscard]] ONCHIP_INLINE BlockList* of_packed(const WorkGrid& grid, const WorkItem& item) const {
    if (item.sequence.lengths.queries == 0 || item.sequence.lengths.keys == 0) return nullptr;
    BlockList& found = list(line_of(item), first_rank(grid, item.sequence) + item.rank);
    return found.sequence == item.sequence.index ? &found : nullptr;
  }

  // A tile's block of this number. Without a mask its blocks would have ids from `first` on, `step` apart.
  template <bool kOfFunction>
  [[nodiscard]] ONCHIP_INLINE ListedBlock at(const ListedBlock* blocks, int number, int first, int step) const {
    if constexpr (!kOfFunction) return blocks[number];
    if (blocks == nullptr) return ListedBlock::of(first + number * step, true);
    const int written = min(number, capacity - 1);
    ListedBlock block = blocks[written];
    if (number > written) block.code = static_cast<int>(block.code + 2U * (number - written) * step);
    return block;
  }

  // Only under `deterministic`. For each block of the split, listed or not: how many tiles of earlier keys visit it.
  [[nodiscard]] ONCHIP_INLINE int* turns(ListedBlock* blocks) const {
    return reinterpret_cast<int*>(blocks + capacity + 1);
  }

 private:
  // One block is spare, for readers that run ahead.
  [[nodiscard]] ONCHIP_CONSTEXPR i64 stride() const {
    return round_up<i64>(6 + i64{capacity} * (with_turns ? 3 : 2), StoredBits::kRowWords);
  }
};

}  // namespace onchip
