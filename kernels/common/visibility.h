// Which keys a row may see. The CPU backend, the planner and the kernels all take it from here.
#pragma once

#include "common/portable.h"

namespace onchip {

// The longest sequence, and the most tokens in a packed batch. A position plus a window side then fits 32 bits.
inline constexpr int kMaxTokens = (1 << 29) - 1;
// A window side that hides nothing at any length.
inline constexpr int kOpenSide = 1 << 30;

// Half-open; empty when end <= begin.
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR int size() const { return max(end - begin, 0); }
  [[nodiscard]] ONCHIP_CONSTEXPR bool contains(int index) const { return begin <= index && index < end; }
};

struct Lengths {
  int queries = 0;
  int keys = 0;

  // Queries line up with the last keys.
  [[nodiscard]] ONCHIP_CONSTEXPR int position(int row) const { return row + keys - queries; }
};

// Causal attention is right == 0. Both ends of keys_of() and of rows_of() never fall as their argument grows, so the
// first and the last member of a tile bound all that lie between.
struct Visibility {
  int left = kOpenSide;
  int right = kOpenSide;
  int chunk = 0;  // 0: no chunks

  [[nodiscard]] ONCHIP_CONSTEXPR bool hides_nothing() const {
    return left == kOpenSide && right == kOpenSide && chunk == 0;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR Range keys_of(int row, Lengths lengths) const {
    const int position = lengths.position(row);
    const Range keys = within_chunk({position - left, position + right + 1}, position);
    return {max(keys.begin, 0), min(keys.end, lengths.keys)};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR Range rows_of(int key, Lengths lengths) const {
    const Range positions = within_chunk({key - right, key + left + 1}, key);
    const int first = lengths.position(0);
    return {max(positions.begin - first, 0), min(positions.end - first, lengths.queries)};
  }

  // No row sees an earlier key.
  [[nodiscard]] ONCHIP_CONSTEXPR int first_seen(Lengths lengths) const {
    return (left < kOpenSide || chunk > 0) && lengths.queries > 0 ? keys_of(0, lengths).begin : 0;
  }

  // Covers every key that some row of `rows`, which must not be empty, sees.
  [[nodiscard]] ONCHIP_CONSTEXPR Range keys_of_any(Range rows, Lengths lengths) const {
    return {keys_of(rows.begin, lengths).begin, keys_of(rows.end - 1, lengths).end};
  }

  // The keys that need no mask, because every row of `rows` sees them.
  [[nodiscard]] ONCHIP_CONSTEXPR Range keys_of_all(Range rows, Lengths lengths) const {
    return {keys_of(rows.end - 1, lengths).begin, keys_of(rows.begin, lengths).end};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR Range rows_of_any(Range keys, Lengths lengths) const {
    return {rows_of(keys.begin, lengths).begin, rows_of(keys.end - 1, lengths).end};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR Range rows_of_all(Range keys, Lengths lengths) const {
    return {rows_of(keys.end - 1, lengths).begin, rows_of(keys.begin, lengths).end};
  }

 private:
  [[nodiscard]] ONCHIP_CONSTEXPR Range within_chunk(Range range, int position) const {
    if (chunk == 0) return range;
    // Every negative position lies in a chunk without keys, so one chunk can stand for them all.
    const int first = position < 0 ? -chunk : position - position % chunk;
    return {max(range.begin, first), min(range.end, first + chunk)};
  }
};

}  // namespace onchip
