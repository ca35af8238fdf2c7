// How the forward pass is cut into tiles.
#pragma once

#include "common/block_lists.h"

namespace onchip {

// Tiles and their blocks of keys are counted back from the end. What sticks out then lies before the sequence, at
// negative coordinates, where TMA reads zeros and never a neighbour's tokens. Under a causal mask the partial tile is
// then also the shortest.
struct alignas(16) ForwardTile {
  int blocks = 0;     // 0 ends the stream
  int first_key = 0;  // of the first block
  Range unmasked;     // keys that every row sees
  int first_token = 0;
  int first_head = 0;
  int kv_head = 0;
  short split = 0;
  bool lacks_bits = false;  // some listed block does
  int first_seen = 0;       // no row sees an earlier key
  Sequence sequence;
  const ListedBlock* listed = nullptr;  // under a mask, which then sets `blocks` too
};

struct Row {
  int token, head;
};

// GQA packing: heads that share K and V share a tile, which keeps tiles full for short queries and narrow under a
// window. Row r of a tile is token r / gqa_heads and head r % gqa_heads.
struct ForwardWork {
  WorkGrid grid;  // a track is a split of `gqa_heads` heads; rank 0 holds the last queries
  Visibility visibility;
  Divisor block_keys;
  Divisor group_heads;  // query heads for each KV head
  Divisor splits;
  // Blocks end on multiples of this, counted from the sequence's end or, as in pages, from its start.
  Divisor key_grain;
  bool grain_from_start = false;
  Divisor bias_sharers{1};  // sequences whose tiles alternate, so that they read their common bias together
  int gqa_heads = 1;
  u32 row_to_token = 0;  // set by set_gqa_heads

  ONCHIP_CONSTEXPR void set_gqa_heads(int heads) {
    gqa_heads = heads;
    row_to_token = (1U << 16) / heads + 1;
  }

  // Counted from the tile's first token and head. Cheaper than a Divisor, and exact for up to 256 rows.
  [[nodiscard]] ONCHIP_CONSTEXPR Row row_from_first(int row) const {
    const int token = static_cast<int>(row * row_to_token >> 16);
    return {token, row - token * gqa_heads};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int tile_tokens() const { return grid.tile_tokens.value(); }

  ONCHIP_INLINE void describe(ForwardTile& tile, const WorkItem& item) const {
    const Lengths lengths = item.sequence.lengths;
    const int split = splits.remainder(item.track);
    const int first_head = splits.floor(item.track) * gqa_heads;
    tile.sequence = item.sequence;
    tile.split = static_cast<short>(split);
    tile.first_head = first_head;
    tile.kv_head = group_heads.floor(first_head);

    const int end = lengths.queries - item.rank * tile_tokens();
    tile.first_token = end - tile_tokens();
    const Range rows{max(end - tile_tokens(), 0), end};
    tile.unmasked = visibility.keys_of_all(rows, lengths);

    const Range keys = visibility.keys_of_any(rows, lengths);
    tile.first_seen = keys.begin;
    const int keys_end = keys.size() > 0 ? on_grain(keys.end, lengths) : keys.begin;
    const int all = block_keys.ceil(keys_end - keys.begin);
    const Range own{splits.floor(all * split), splits.floor(all * (split + 1))};
    // A tile without keys runs one block of masked zeros, so that the pipeline has no special case.
    tile.blocks = max(own.size(), 1);
    tile.first_key = own.size() > 0 ? keys_end - own.end * block_keys.value() : -block_keys.value();
  }

 private:
  [[nodiscard]] ONCHIP_CONSTEXPR int on_grain(int key, Lengths lengths) const {
    if (grain_from_start) return key_grain.ceil(key) * key_grain.value();
    return key + key_grain.remainder(lengths.keys - key);
  }
};

// ForwardWork under a mask or a bias: it reorders tiles, and takes their blocks from the lists.
template <bool kListed, bool kOfFunction = false, bool kBiased = true>
struct ArrangedForwardWork {
  static constexpr bool kMayBePacked = kOfFunction && !kBiased;

  const ForwardWork& work;
  const BlockLists& lists;
  const WorkGrid& grid = work.grid;

  ONCHIP_INLINE void describe(ForwardTile& tile, WorkItem item) const {
    if (kMayBePacked && grid.sequences.packed()) return describe(tile, item, lists.of_packed(grid, item));
    if constexpr (kBiased) {
      const int sharer = work.bias_sharers.remainder(item.sequence.index);
      const int place = sharer * grid.tracks.value() + item.track;
      item.sequence = grid.sequences.unpacked(item.sequence.index - sharer + work.bias_sharers.remainder(place));
      item.track = work.bias_sharers.floor(place);
    }
    if constexpr (!kListed) return work.describe(tile, item);
    const int line = lists.line_of(item);
    item.rank = lists.list(line, item.rank).rank;
    describe(tile, item, &lists.list(line, item.rank));
  }

 private:
  ONCHIP_INLINE void describe(ForwardTile& tile, const WorkItem& item, BlockList* list) const {
    if (kMayBePacked && list == nullptr) {
      work.describe(tile, item);
      tile.listed = nullptr;
      tile.lacks_bits = true;
      return;
    }
    const int blocks = list->size;
    const bool lacks_bits = kOfFunction && list->lacks_bits != 0;
    work.describe(tile, item);
    tile.blocks = blocks;
    tile.listed = list->blocks();
    tile.lacks_bits = lacks_bits;
  }
};

}  // namespace onchip
