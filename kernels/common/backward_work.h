// How the backward pass is cut into tiles, and where the partial sums of dQ live.
#pragma once

#include "common/block_lists.h"

namespace onchip {

inline constexpr int kBackwardKeys = 128;  // in a tile on Hopper, and the most elsewhere

// A tile keeps some keys of one KV head and visits blocks of queries, last first, each for every one of its heads.
// As in the forward pass both sides are cut from the end, so what sticks out lies at negative coordinates.
struct alignas(16) BackwardTile {
  int stride = 0;  // from one of its blocks to the next; 0 ends the stream
  int first_key = 0;
  Range unmasked;       // rows that see every key that exists, or do not exist themselves
  int first_block = 0;  // block b holds the rows before queries - b * rows
  int blocks = 0;
  int skipped = 0;  // of these, how many are visited last instead of first
  int kv_head = 0;
  int first_head = 0;
  int split = 0;
  int centred = 0;  // whether its head has one of the KeyCentres
  Sequence sequence;
  ListedBlock* listed = nullptr;  // under a mask, which then sets `blocks` too
};

struct BackwardWork {
  WorkGrid grid;  // a track is a split of a KV head; rank 0 holds the first keys
  Visibility visibility;
  Divisor block_rows;
  // When there are too few tiles, splits share out a tile's heads, and then take turns at its blocks.
  Divisor splits;
  Divisor block_splits;  // those that have the same heads
  int tile_heads = 1;
  // Under a sliding window, the most blocks of a tile; else 1. A tile starts at its block that is a multiple of this,
  // and wraps around. Neighbouring tiles then visit a block at the same time, and find it and its sums in L2.
  Divisor period{1};
  // So many tracks of the batch, which must be causal, go in the opposite order: last keys first, each tile from its
  // diagonal down. A tile then reaches a block at least a step after the one it has to wait for under `deterministic`.
  int mirrored_tracks = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR int tile_keys() const { return grid.tile_tokens.value(); }

  // A kernel passes tile_keys() as a constant.
  ONCHIP_INLINE void describe(BackwardTile& tile, const WorkItem& item, int keys_in_tile = kBackwardKeys) const {
    const Lengths lengths = item.sequence.lengths;
    const int split = block_splits.remainder(item.track);
    const bool mirrored = item.sequence.index * grid.tracks.value() + item.track < mirrored_tracks;
    tile.stride = mirrored ? -block_splits.value() : block_splits.value();
    tile.sequence = item.sequence;
    tile.split = splits.remainder(item.track);
    tile.kv_head = splits.floor(item.track);
    tile.first_head = block_splits.floor(item.track) * tile_heads;

    const int first_key = lengths.keys - (mirrored ? item.rank + 1 : grid.ranks(lengths) - item.rank) * keys_in_tile;
    const Range keys{max(first_key, 0), first_key + keys_in_tile};
    const Range all = visibility.rows_of_all(keys, lengths);
    tile.first_key = first_key;
    tile.unmasked = {all.begin == 0 ? -block_rows.value() : all.begin, all.end};

    const Range rows = visibility.rows_of_any(keys, lengths);
    Range blocks;
    if (rows.size() > 0)
      blocks = {block_rows.floor(lengths.queries - rows.end), block_rows.ceil(lengths.queries - rows.begin)};
    const int first = block_splits.ceil(blocks.begin - split);
    tile.blocks = block_splits.ceil(blocks.end - split) - first;
    tile.first_block = (mirrored ? first + tile.blocks - 1 : first) * block_splits.value() + split;
    const int before_multiple = period.ceil(first) * period.value() - first;
    tile.skipped = before_multiple < tile.blocks ? before_multiple : 0;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int first_row(Lengths lengths, int block) const {
    return lengths.queries - (block + 1) * block_rows.value();
  }

  // How many earlier tiles visit this block.
  [[nodiscard]] ONCHIP_CONSTEXPR int turn(const BackwardTile& tile, int block, int keys_in_tile = kBackwardKeys) const {
    const Lengths lengths = tile.sequence.lengths;
    if (tile.stride < 0) {
      const int end_seen = visibility.keys_of(first_row(lengths, block - 1) - 1, lengths).end;
      return ceil_div(max(end_seen - tile.first_key - keys_in_tile, 0), keys_in_tile);
    }
    const int first_seen = visibility.keys_of(max(first_row(lengths, block), 0), lengths).begin;
    return ceil_div(max(tile.first_key - first_seen, 0), keys_in_tile);
  }
};

// BackwardWork under a mask: it takes a tile's blocks from the lists.
template <bool kOfFunction = false>
struct ListedBackwardWork {
  const BackwardWork& work;
  const BlockLists& lists;
  const WorkGrid& grid = work.grid;

  ONCHIP_INLINE void describe(BackwardTile& tile, const WorkItem& item, int keys_in_tile = kBackwardKeys) const {
    work.describe(tile, item, keys_in_tile);
    const bool packed = kOfFunction && grid.sequences.packed();
    BlockList* const list = packed ? lists.of_packed(grid, item) : &lists.list(lists.line_of(item), item.rank);
    if (packed && list == nullptr) {
      tile.listed = nullptr;
      if (lists.with_turns) tile.blocks = 0;  // since it has no turns
      return;
    }
    tile.blocks = list->size;
    tile.listed = list->blocks();
  }

  [[nodiscard]] ONCHIP_INLINE int turn(const BackwardTile& tile, int block) const {
    return lists.turns(tile.listed)[work.block_splits.floor(block)];
  }
};

// What stands for a row's delta until the preprocess has computed it: a NaN that no arithmetic gives.
inline constexpr u32 kPendingDelta = ~0U;

// The float32 sums of dQ, in the order of the registers that hold them, and padded only to pairs of tokens.
//
// Each slab of a head has a row of pairs, counted from the end of their sequence. A pair holds 32 quads; quad
// 8w + (i ^ swizzle) is column 16w + i of both tokens, then column 16w + i + 8 of both.
struct QuerySums {
  static constexpr int kPairBytes = 32 * 16;
  static constexpr int kSenders = 2;

  char* pairs = nullptr;
  // For each block and head, how many visitors have announced their part. The first stores, so nothing needs zeroing.
  u32* turns = nullptr;
  // For each sequence and KV head, kSenders for each tile whose parts have all arrived.
  u32* arrived = nullptr;
  // If the kernel adds up dS, a block's rows for each of the turns; see KeyCentres.
  float* row_sums = nullptr;
  int kv_heads = 0;
  i64 pairs_per_head = 0;
  i64 turns_per_head = 0;

  // Spreads over all banks the four pairs that a quad of lanes holds. `pair` counts from the start of a block.
  static ONCHIP_CONSTEXPR int swizzle(int pair) { return pair % 4 * 2; }

  static ONCHIP_CONSTEXPR i64 tokens_before(const Sequences& all, const Sequence& sequence) {
    return all.packed() ? sequence.q_origin : i64{sequence.index} * all.tokens.queries;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int counter_of(const Sequence& sequence, int kv_head) const {
    return sequence.index * kv_heads + kv_head;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 slab_bytes() const { return pairs_per_head * kPairBytes; }
  [[nodiscard]] ONCHIP_CONSTEXPR char* first_slab(int head, int slabs) const {
    return pairs + head * (slabs * slab_bytes());
  }

  // Just past the sequence's last pair. In a packed batch, any sequence may have an odd length.
  static ONCHIP_CONSTEXPR i64 end_pair(const Sequences& all, const Sequence& sequence) {
    const int pairs = (sequence.lengths.queries + 1) >> 1;
    return pairs + (all.packed() ? (i64{sequence.q_origin} + sequence.index) >> 1 : i64{sequence.index} * pairs);
  }

  template <int kRows>
  [[nodiscard]] ONCHIP_CONSTEXPR i64 first_turn(const Sequences& all, const Sequence& sequence, int head) const {
    return head * turns_per_head + static_cast<i64>(static_cast<u64>(tokens_before(all, sequence)) / kRows) +
           sequence.index;
  }
};

}  // namespace onchip
