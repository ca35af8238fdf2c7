// The layout of a prepared mask, for whatever writes or reads one on either backend.
#pragma once

#include "common/sequences.h"
#include "common/view.h"

namespace onchip {

// A bias that is broadcast over the keys is widened to one block, which serves for all.
inline constexpr int kMostBiasKeys = 128;

// A copy to shared memory must start on 16 bytes. So the rows of a bias end on 16 bytes, and its blocks a multiple of
// 8 keys before that.
inline constexpr int kBiasAlignment = 8;

struct BiasColumns {
  int first = 0;  // of key 0
  int step = 0;

  // Rounding moves only the blocks that lie wholly before the first key.
  [[nodiscard]] ONCHIP_CONSTEXPR int of(int key) const { return (first + key * step) & -kBiasAlignment; }
};

// A bias whose rows start and end on 16 bytes, seen as 16-bit columns.
struct AlignedBias {
  View view;
  BiasColumns columns;
  int width = 0;  // of a row
};

// What a part of a mask holds. Both are false if it has no elements.
struct MaskContent {
  bool kept = false;
  bool hidden = false;

  [[nodiscard]] ONCHIP_CONSTEXPR MaskContent joined(MaskContent other) const {
    return {kept || other.kept, hidden || other.hidden};
  }
  [[nodiscard]] ONCHIP_CONSTEXPR bool is_partial() const { return kept && hidden; }
};

// The part of the mask under one block of a tile.
struct MaskPatch {
  int id;  // see ListedBlock
  Range heads, rows, keys;
};

// The contents of 32 neighbouring cells, a bit for each.
struct alignas(8) MaskCells {
  u32 kept = 0;
  u32 hidden = 0;
};

// A plane is the mask of one sequence and head. There are two arrays:
//   words  u32       [planes, queries, words]  bit i of word w keeps key 32 w + i
//   cells  MaskCells [planes, bands, spans]    a cell is one word of a band of 32 queries; a span is 32 cells
// Bits past the last key repeat it, and cells past the last word are 0. Readers clamp each index into its side, so a
// side of 1 stands for all, and what lies outside the mask reads as something harmless.
struct MaskLayout {
  static constexpr int kCellSide = 32;

  int batch = 1;
  int heads = 1;
  int queries = 1;
  int keys = 1;

  // The layout of a call's mask, dense or prepared: the sides of the call, but 1 where the mask has stride 0.
  static ONCHIP_CONSTEXPR MaskLayout of(const View& mask, int batch, int heads, Lengths lengths) {
    const auto side = [](i64 stride, int length) { return stride == 0 ? 1 : length; };
    return {side(mask.batch_stride, batch), side(mask.head_stride, heads), side(mask.token_stride, lengths.queries),
            side(mask.dim_stride, lengths.keys)};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 planes() const { return i64{batch} * heads; }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 elements() const { return planes() * queries * keys; }
  [[nodiscard]] ONCHIP_CONSTEXPR int words() const { return (keys + 31) >> 5; }
  [[nodiscard]] ONCHIP_CONSTEXPR int bands() const { return (queries + 31) >> 5; }
  [[nodiscard]] ONCHIP_CONSTEXPR int spans() const { return (words() + 31) >> 5; }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 cells_at() const { return round_up<i64>(planes() * queries * words() * 4, 256); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 bytes() const { return cells_at() + planes() * bands() * spans() * 8; }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 plane(int sequence, int head) const {
    return i64{min(sequence, batch - 1)} * heads + min(head, heads - 1);
  }
  [[nodiscard]] ONCHIP_CONSTEXPR int row_of(int query) const { return clamped(query, 0, queries - 1); }
  [[nodiscard]] ONCHIP_CONSTEXPR int band_of(int query) const { return row_of(query) >> 5; }
  [[nodiscard]] ONCHIP_CONSTEXPR int word_of(int key) const { return clamped(key, 0, keys - 1) >> 5; }
};

// Only a mask with elements may be read.
struct PreparedMask {
  MaskLayout layout;
  u32* words = nullptr;
  MaskCells* cells = nullptr;

  static ONCHIP_INLINE PreparedMask at(void* data, MaskLayout layout) {
    return {layout, static_cast<u32*>(data),
            reinterpret_cast<MaskCells*>(static_cast<char*>(data) + layout.cells_at())};
  }

  [[nodiscard]] ONCHIP_INLINE u32* row(i64 plane, int query) const {
    return words + (plane * layout.queries + layout.row_of(query)) * layout.words();
  }

  [[nodiscard]] ONCHIP_INLINE MaskCells* band(i64 plane, int index) const {
    return cells + (plane * layout.bands() + index) * layout.spans();
  }

  [[nodiscard]] ONCHIP_INLINE bool keeps(i64 plane, int query, int key) const {
    return (row(plane, query)[layout.word_of(key)] >> (key & 31) & 1) != 0;
  }

  // Bit i keeps key `first_key + i` of a row().
  [[nodiscard]] ONCHIP_INLINE u32 bits_from(const u32* row, int first_key) const {
    const u64 both = u64{row[layout.word_of((first_key | 31) + 1)]} << 32 | row[layout.word_of(first_key)];
    return static_cast<u32>(both >> (first_key & 31));
  }

  // What the cells under a tile hold, which may be more than the tile does. The tile must have rows, and from 1 to 992
  // keys.
  [[nodiscard]] ONCHIP_INLINE MaskContent content(i64 plane, Range rows, Range keys) const {
    const int first = layout.word_of(keys.begin);
    const int last = layout.word_of(keys.end - 1);
    u64 kept = 0;
    u64 hidden = 0;
    for (int index = layout.band_of(rows.begin); index <= layout.band_of(rows.end - 1); ++index) {
      const MaskCells low = band(plane, index)[first >> 5];
      const MaskCells high = band(plane, index)[last >> 5];
      kept |= u64{high.kept} << 32 | low.kept;
      hidden |= u64{high.hidden} << 32 | low.hidden;
    }
    const u64 touched = ((u64{2} << (last - first)) - 1) << (first & 31);
    return {(kept & touched) != 0, (hidden & touched) != 0};
  }

  [[nodiscard]] ONCHIP_INLINE MaskContent content(int sequence, const MaskPatch& patch) const {
    MaskContent all;
    const i64 last = layout.plane(sequence, patch.heads.end - 1);
    for (i64 plane = layout.plane(sequence, patch.heads.begin); plane <= last; ++plane)
      all = all.joined(content(plane, patch.rows, patch.keys));
    return all;
  }
};

// Which of its sequence's new tokens, which are the last keys, each query of a paged call sees.
struct TreeMask {
  View kept;       // of bool; its dims are keys
  int tokens = 0;  // the length of both sides
};

// A bit for each key that no row sees, and whose K or V is not finite. Loaders zero such keys, because P = 0 would not
// cancel a NaN.
struct SpoiltKeys {
  // Readers of a packed batch may run this far past its end.
  static constexpr int kSpareWords = 8;

  u32* words = nullptr;  // [batch, kv_heads, words_in_head]
  int kv_heads = 0;
  int words_in_head = 0;
  bool packed = false;  // then the batch side has length 1, and each sequence begins a word; see Sequences::owner_of

  template <bool kMayBePacked>
  [[nodiscard]] ONCHIP_CONSTEXPR const u32* of(const Sequence& sequence, int kv_head) const {
    if (kMayBePacked && packed)
      return words + i64{kv_head} * words_in_head + (sequence.kv_origin >> 5) + sequence.index;
    return words + (i64{sequence.index} * kv_heads + kv_head) * words_in_head;
  }

  // `head` comes from of(). This may also report keys near the block.
  [[nodiscard]] ONCHIP_INLINE bool any(const u32* head, int first_key, int keys) const {
    u32 bits = 0;
    for (int word = 0; word <= ceil_div(keys, 32); ++word)
      bits |= head[clamped((first_key >> 5) + word, 0, words_in_head - 1)];
    return bits != 0;
  }

  [[nodiscard]] ONCHIP_INLINE bool has(const u32* head, int key) const {
    return Range{0, 32 * words_in_head}.contains(key) && (head[key >> 5] >> (key & 31) & 1) != 0;
  }
};

}  // namespace onchip
