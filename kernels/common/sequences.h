// Where the sequences of a batch lie.
#pragma once

#include "common/divisor.h"
#include "common/visibility.h"

namespace onchip {

struct Sequence {
  int index = 0;
  // What stands for the batch coordinate in a tensor: the index or, when packed, the first token. Kernels address
  // packed tensors with a batch stride equal to the token stride.
  int q_origin = 0;
  int kv_origin = 0;
  Lengths lengths;
};

struct Sequences {
  int count = 0;
  Lengths tokens;  // the token sides of Q and K
  bool is_packed = false;
  bool is_paged = false;  // then kv_starts holds lengths, and tokens.keys is the most that one may be
  int unseen_keys = 0;    // before the first row's window, unless packed
  const int* q_starts = nullptr;
  const int* kv_starts = nullptr;
  i64 q_starts_stride = 0;
  i64 kv_starts_stride = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR bool packed() const { return is_packed; }

  // A packed batch is cut into pieces: its sequences, then the queries before and after all of them, which see no keys,
  // and likewise the keys, which no query sees. Offsets are clamped, so bad ones cannot lead outside the tensors.
  [[nodiscard]] ONCHIP_CONSTEXPR int pieces() const { return count + 4; }

  [[nodiscard]] ONCHIP_INLINE Sequence piece(int i) const {
    const Range queries = span(q_starts, q_starts_stride, tokens.queries, i, count);
    const Range keys = is_paged ? Range{0, i < count ? paged_keys(i) : 0}
                                : span(kv_starts, kv_starts_stride, tokens.keys, i, count + 2);
    return {i < count ? i : 0, queries.begin, keys.begin, {queries.size(), keys.size()}};
  }

  [[nodiscard]] ONCHIP_INLINE Sequence unpacked(int i) const {
    return {i, i, i, {tokens.queries, is_paged ? paged_keys(i) : tokens.keys}};
  }

  [[nodiscard]] ONCHIP_INLINE Sequence at(int i) const { return packed() ? piece(i) : unpacked(i); }

  // Whether a sequence's length and offsets are in range, and its neighbours' offsets do not make them overlap it.
  [[nodiscard]] ONCHIP_INLINE bool is_sound(int i) const {
    if (is_paged && !Range{0, tokens.keys + 1}.contains(kv_starts[i * kv_starts_stride])) return false;
    if (!is_packed) return true;
    // Read before the keys' offsets are judged, so that all loads are under way together.
    const bool has_sound_queries = has_sound_offsets(q_starts, q_starts_stride, tokens.queries, i);
    return (is_paged || has_sound_offsets(kv_starts, kv_starts_stride, tokens.keys, i)) && has_sound_queries;
  }

  // The sequence of a packed batch that holds a query, or -1.
  [[nodiscard]] ONCHIP_INLINE int holder_of(int token) const {
    int low = -1, high = count + 1;  // the last entry at or before the token is from low to high - 1
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      (q_starts[middle * q_starts_stride] <= token ? low : high) = middle;
    }
    return low < count ? low : -1;
  }

  // Cuts each sequence of a packed batch into units of queries or of keys. Unit u of sequence i then has the number
  // `unit.floor(origin) + i + u`. This finds the only sequence that may have a number, or -1.
  [[nodiscard]] ONCHIP_INLINE int owner_of(int number, const Divisor& unit, bool of_keys) const {
    int low = -1, high = count;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      const int origin = of_keys ? clamped(kv_starts[middle * kv_starts_stride], 0, tokens.keys)
                                 : clamped(q_starts[middle * q_starts_stride], 0, tokens.queries);
      (unit.floor(origin) + middle <= number ? low : high) = middle;
    }
    return low >= 0 && is_sound(low) ? low : -1;
  }

 private:
  [[nodiscard]] ONCHIP_INLINE int paged_keys(int i) const {
    return clamped(kv_starts[i * kv_starts_stride], 0, tokens.keys);
  }

  [[nodiscard]] ONCHIP_INLINE bool has_sound_offsets(const int* starts, i64 stride, int total, int i) const {
    const int before = starts[max(i - 1, 0) * stride];
    const int begin = starts[i * stride];
    const int end = starts[(i + 1) * stride];
    const int after = starts[min(i + 2, count) * stride];
    return max(before, 0) <= begin && begin <= end && end <= min(after, total);
  }

  [[nodiscard]] ONCHIP_INLINE Range span(const int* starts, i64 stride, int total, int i, int first_stray) const {
    const auto start = [&](int entry) { return clamped(starts[entry * stride], 0, total); };
    if (i < count) return {start(i), start(i + 1)};
    if (i == first_stray) return {0, start(0)};
    if (i == first_stray + 1) return {start(count), total};
    return {};
  }
};

}  // namespace onchip
