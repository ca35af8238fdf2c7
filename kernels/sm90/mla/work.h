// Stream-K for the MLA kernel. A worker is one to four CTAs that take 64 rows each along the same keys. A unit of work
// is a tile of those rows or, under `deterministic`, one of its fixed parts. All units lie end to end, each as long as
// its cost, and each worker takes an equal range. So only a worker's first and last unit can be cut.
#pragma once

#include "common/divisor.h"
#include "common/sequences.h"

namespace onchip {

inline constexpr int kMlaRows = 64;  // of a CTA
inline constexpr int kMlaKeys = 64;  // in a block

// What a worker attends to in one go. Rows are the query heads of a KV head, token by token.
struct MlaPart {
  Sequence sequence;
  int kv_head = 0;
  Range rows;
  Range keys;  // with indices, places in the list
  // Where its first row goes among the partial results; -1 if this is the whole tile, whose result is final.
  int partial_row = -1;

  // Blocks start on multiples of their size, so that they lie alike in every page.
  [[nodiscard]] ONCHIP_CONSTEXPR int first_key() const { return keys.begin & -kMlaKeys; }
  [[nodiscard]] ONCHIP_CONSTEXPR int blocks() const {
    return quotient(keys.end - first_key() + kMlaKeys - 1, kMlaKeys);
  }

  ONCHIP_CONSTEXPR void keep_keys(Range kept) { keys = kept.size() > 0 ? kept : Range{}; }
  ONCHIP_CONSTEXPR void keep_blocks(Range kept) {
    keep_keys({max(keys.begin, first_key() + kept.begin * kMlaKeys), min(keys.end, first_key() + kept.end * kMlaKeys)});
  }
};

// The parts of a tile, for the combine kernel. Each part has such a list, and combines its share of the tile.
struct alignas(16) MlaPartList {
  int parts = 0;
  int own = 0;
  int first_row = 0;   // of part 0
  int later_rows = 0;  // part i starts i slots further on
  int q_origin = 0;
  int kv_head = 0;
  Range rows;
};

struct MlaSequence {
  Sequence sequence;
  int row_tiles = 0;  // of a KV head
  int fixed_parts = 1;
  int units = 0;
  bool is_stray = false;  // queries of a packed batch that belong to no sequence
};

// Sums over sequences.
struct MlaTally {
  i64 units = 0;
  i64 cost = 0;
  int longest = 0;  // the highest cost of a unit

  [[nodiscard]] ONCHIP_CONSTEXPR MlaTally operator+(const MlaTally& other) const {
    return {units + other.units, cost + other.cost, max(longest, other.longest)};
  }
};

struct MlaLayout {
  static constexpr int kFractionBits = 16;

  bool counts_units = false;  // then each costs 1, none is cut, and `per_worker` is in fixed point
  i64 length = 0;
  i64 per_worker = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR i64 start_of(int worker) const {
    return min(worker * per_worker >> (counts_units ? kFractionBits : 0), length);
  }
};

// A worker's units. The sequence that holds its start sets one half of the fields, and that which holds its end the
// rest.
struct MlaRange {
  struct Cut {
    int block = 0;
    MlaPartList list;  // without parts if the unit is not cut here
  };

  int sequence = 0;
  int unit = 0;  // in that sequence
  i64 begin = 0;
  i64 end = 0;  // among all units
  Cut head, tail;
};

struct MlaWork {
  static constexpr int kStartCost = 1;  // of a unit, in blocks: loading Q and storing the result

  Sequences sequences;
  Visibility visibility;
  int top_k = -1;                 // -1 without indices
  int most_queries = kMaxTokens;  // with fewer, longer sequences and stray queries are the forward kernel's
  int kv_heads = 1;
  Divisor group_heads;
  Divisor worker_ctas;
  Divisor tile_rows;
  int workers = 1;
  int late_workers = 0;   // the last of the grid
  int slot_rows = 0;      // of the partial results, from one part of a tile to the next
  int cut_cost = 0;       // of writing and combining partial results, in blocks
  int least_cost = 1;     // that is worth a worker
  int spare_eighths = 0;  // of its share of HBM's bandwidth, that a worker can add while others idle
  // Under `deterministic`, a sequence of few queries is cut by its own length alone, and no other is cut.
  int fixed_parts = 0;
  int fixed_queries = 0;
  int least_fixed_blocks = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR bool indexed() const { return top_k >= 0; }
  [[nodiscard]] ONCHIP_CONSTEXPR int pieces() const {
    return sequences.count + (sequences.packed() && most_queries == kMaxTokens ? 2 : 0);
  }

  // With indices each token has its own keys, so a tile holds only one.
  [[nodiscard]] ONCHIP_CONSTEXPR int row_tiles(int queries) const {
    return indexed() ? queries * token_tiles() : tile_rows.ceil(queries * group_heads.value());
  }

  [[nodiscard]] ONCHIP_INLINE MlaSequence at(int index) const {
    MlaSequence own{sequences.at(index)};
    own.is_stray = index >= sequences.count;
    own.row_tiles = own.sequence.lengths.queries <= most_queries ? row_tiles(own.sequence.lengths.queries) : 0;
    if (own.row_tiles > 0 && fixed_parts > 1 && own.sequence.lengths.queries <= fixed_queries) {
      const int blocks = with_keys_of(own, {0, own.sequence.lengths.queries}).blocks();
      own.fixed_parts = max(quotient_up(blocks, fixed_blocks(blocks)), 1);
    }
    own.units = own.row_tiles * kv_heads * own.fixed_parts;
    return own;
  }

  // Under a causal mask, tiles differ in length. Each counts as a typical one, and unit() alternates short and long.
  [[nodiscard]] ONCHIP_INLINE MlaTally tally(const MlaSequence& own) const {
    if (own.units == 0) return {};
    const auto blocks_of = [&](int tile) { return with_keys_of(own, tokens_of(rows_of(own, tile))).blocks(); };
    int typical = blocks_of(own.row_tiles / 2);
    if (own.row_tiles > 1 && !indexed()) typical = max(typical, (blocks_of(0) + blocks_of(own.row_tiles - 1)) / 2);
    const int cost = (own.fixed_parts > 1 ? quotient_up(typical, own.fixed_parts) : typical) + kStartCost;
    return {own.units, i64{own.units} * cost, cost};
  }

  [[nodiscard]] ONCHIP_INLINE MlaLayout layout(const MlaTally& all) const {
    const i64 cost = max<i64>(ceil_div<i64>(all.cost, workers), least_cost);
    const i64 units = ceil_div<i64>(all.units, workers);
    if (units * all.longest > cost + max<i64>(cut_cost, cost * spare_eighths / 8)) return {false, all.cost, cost};
    // Idle workers are spread over the grid. Together they would fill whole GPCs, and the other GPCs cannot take all
    // of HBM's bandwidth. But the last few stay idle, because under PDL they start late.
    const i64 even = units << MlaLayout::kFractionBits;
    return {true, all.units, min(ceil_div<i64>(all.units << MlaLayout::kFractionBits, workers - late_workers), even)};
  }

  // Sets whichever ends of a worker's range lie in a sequence, which has this tally and follows those summed in
  // `before`.
  ONCHIP_INLINE void claim(MlaRange& range, int worker, const MlaLayout& layout, int index, const MlaTally& before,
                           const MlaTally& own) const {
    const int cost = layout.counts_units ? 1 : own.longest;
    const i64 origin = layout.counts_units ? before.units : before.cost, length = own.units * cost;
    const i64 begin = layout.start_of(worker) - origin, end = layout.start_of(worker + 1) - origin;
    if (begin >= end) return;
    const auto cut_at = [&](int number, int offset) {
      if (fixed_parts > 0 || offset == 0) return MlaRange::Cut{};
      const MlaPart tile = unit(at(index), number);
      // The workers on either side of this one that also have a part of the tile.
      const int each = static_cast<int>(min<i64>(layout.per_worker, cost));
      const i64 ahead = begin - i64{number} * cost, beyond = cost - ahead - layout.per_worker;
      const int earlier = ahead > 0 ? quotient_up(static_cast<int>(ahead), each) : 0, first = worker - earlier;
      const int later = beyond > 0 ? quotient_up(static_cast<int>(beyond), each) : 0;
      return MlaRange::Cut{static_cast<int>(i64{offset} * tile.blocks() / cost),
                           {earlier + 1 + later, earlier, (workers + first) * slot_rows, first * slot_rows,
                            tile.sequence.q_origin, tile.kv_head, tile.rows}};
    };
    if (begin >= 0 && begin < length) {
      const int number = static_cast<int>(begin / cost), offset = static_cast<int>(begin - i64{number} * cost);
      range.sequence = index;
      range.unit = number + (fixed_parts > 0 && offset > 0 ? 1 : 0);
      range.begin = before.units + range.unit;
      range.head = cut_at(number, offset);
    }
    if (end > 0 && end <= length) {
      const int number = static_cast<int>(end / cost), offset = static_cast<int>(end - i64{number} * cost);
      range.end = before.units + number + (offset > 0 ? 1 : 0);
      range.tail = cut_at(number, offset);
    }
  }

  // Takes the first unit off a range that is not empty.
  ONCHIP_INLINE void take(MlaRange& range, MlaPart& part) const {
    MlaSequence own = at(range.sequence);
    while (range.unit >= own.units) {
      range.unit = 0;
      own = at(++range.sequence);
    }
    part = unit(own, range.unit++);
    const bool cut_before = range.head.list.parts > 0,
               cut_after = ++range.begin == range.end && range.tail.list.parts > 0;
    if (!cut_before && !cut_after) return;
    part.partial_row = cut_before ? partial_row(range.head.list, range.head.list.own) : range.tail.list.first_row;
    part.keep_blocks({cut_before ? range.head.block : 0, cut_after ? range.tail.block : part.blocks()});
    range.head.list.parts = 0;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int partial_row(const MlaPartList& list, int part) const {
    return part == 0 ? list.first_row : list.later_rows + part * slot_rows;
  }

  // Under stream-K a worker has two lists: of a tile that it continues, and of one that it begins.
  [[nodiscard]] static ONCHIP_CONSTEXPR MlaPartList cut_list(const MlaRange& range, bool begun) {
    return !begun ? range.head.list : range.tail.list.own == 0 ? range.tail.list : MlaPartList{};
  }

  // Under `deterministic` each sequence has this many, which follow from its lengths.
  [[nodiscard]] ONCHIP_CONSTEXPR int fixed_lists() const { return row_tiles(fixed_queries) * kv_heads * fixed_parts; }

  [[nodiscard]] ONCHIP_INLINE MlaPartList fixed_list(int number) const {
    const int index = quotient(number, fixed_lists()), place = number - index * fixed_lists();
    const MlaSequence own = at(index);
    if (own.fixed_parts == 1 || place >= own.units) return {};
    const int part = place % own.fixed_parts;
    const MlaPart first = unit(own, place - part);
    return {own.fixed_parts,         part,          first.partial_row, first.partial_row,
            first.sequence.q_origin, first.kv_head, first.rows};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR Range tokens_of(Range rows) const {
    return {group_heads.floor(rows.begin), group_heads.floor(rows.end - 1) + 1};
  }

 private:
  static ONCHIP_CONSTEXPR int quotient_up(int x, int y) { return quotient(x + y - 1, y); }

  [[nodiscard]] ONCHIP_CONSTEXPR int token_tiles() const { return tile_rows.ceil(group_heads.value()); }

  [[nodiscard]] ONCHIP_CONSTEXPR int fixed_blocks(int blocks) const {
    return max(least_fixed_blocks, quotient_up(blocks, fixed_parts));
  }

  [[nodiscard]] ONCHIP_CONSTEXPR Range rows_of(const MlaSequence& own, int tile) const {
    const int token = indexed() ? quotient(tile, token_tiles()) : 0;
    const int first = token * group_heads.value() + (tile - token * token_tiles()) * tile_rows.value();
    const int end = (indexed() ? token + 1 : own.sequence.lengths.queries) * group_heads.value();
    return {first, min(first + tile_rows.value(), end)};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR MlaPart with_keys_of(const MlaSequence& own, Range tokens) const {
    MlaPart part;
    part.sequence = own.sequence;
    if (!own.is_stray)
      part.keep_keys(indexed() ? Range{0, top_k} : visibility.keys_of_any(tokens, own.sequence.lengths));
    return part;
  }

  [[nodiscard]] ONCHIP_INLINE MlaPart unit(const MlaSequence& own, int number) const {
    const int queries = own.sequence.lengths.queries;
    const int tile = quotient(number, own.fixed_parts), fixed_part = number - tile * own.fixed_parts;
    const int kv_head = quotient(tile, own.row_tiles), rank = tile - kv_head * own.row_tiles;
    const Range rows = rows_of(own, rank % 2 == 0 ? rank / 2 : own.row_tiles - 1 - rank / 2);
    // Fixed parts must not depend on the size of a tile, which depends on the batch.
    MlaPart part = with_keys_of(own, own.fixed_parts > 1 ? Range{0, queries} : tokens_of(rows));
    part.kv_head = kv_head;
    part.rows = rows;
    if (own.fixed_parts == 1) return part;
    const int blocks = fixed_blocks(part.blocks());
    part.keep_blocks({fixed_part * blocks, (fixed_part + 1) * blocks});
    // Both bounds grow by at least a sequence's queries, so their minimum does too.
    const int token = min(own.sequence.index * fixed_queries, sequences.packed() ? own.sequence.q_origin : kMaxTokens);
    part.partial_row =
        fixed_part * slot_rows + (token * kv_heads + kv_head * queries) * group_heads.value() + rows.begin;
    return part;
  }
};

}  // namespace onchip
