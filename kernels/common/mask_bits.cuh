// A thread's part of a mask, for one block. Few blocks are partial and their bits are few, so consumers read them from
// global memory themselves, while they wait for the block's product. Lanes share the reads.
#pragma once

#include "common/fragment.cuh"
#include "common/mask_layout.h"
#include "common/sequences.h"

namespace onchip {

// For a product whose rows are queries, with up to 128 keys.
class RowBits {
 public:
  ONCHIP_INLINE void fetch(int half, const PreparedMask& mask, i64 plane, int query, int first_key) {
    bits_[half] = mask.bits_from(mask.row(plane, query), first_key + ptx::lane_here() % 4 * 32);
  }

  template <int kCount>
  ONCHIP_INLINE void hide(float (&x)[kCount], float hidden) const {
    static_assert(kCount <= 64);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      u32 word;
#pragma unroll
      for (int n = 0; n < kCount / 2; ++n) {
        if (n % 8 == 0) word = __shfl_sync(ptx::kAllLanes, bits_[r], n / 8, 4) >> fragment::first_column();
        const int i = fragment::index(r, n);
        if ((word & 1U << fragment::column(i) % 32) == 0) x[i] = hidden;
      }
    }
  }

 private:
  u32 bits_[2];
};

// For one of a thread's rows. A sequence with more queries than the mask has rows gets NaN.
template <int kCount>
ONCHIP_INLINE void hide_by_tree(float (&x)[kCount], int half, const TreeMask& tree, const Sequence& sequence, int query,
                                int first_key) {
  static_assert(kCount <= 64);
  const int queries = sequence.lengths.queries, drafts = min(queries, tree.tokens);
  const int first = first_key - sequence.lengths.position(0);
  const bool* const row =
      tree.kept.as<const bool>() + tree.kept.offset(sequence.index, clamped(query, 0, drafts - 1), 0);
  // Only the groups of eight columns that hold drafts are looked up.
  const int begin = ptx::uniform(max(-first, 0) / 8),
            end = ptx::uniform(drafts == 0 ? 0 : min((drafts - first + 7) / 8, kCount / 4));
  u32 hidden = 0;
#pragma unroll 1
  for (int group = begin; group < end; ++group) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int draft = first + 8 * group + fragment::first_column() + i;
      const bool kept = row[clamped(draft, 0, drafts - 1) * tree.kept.dim_stride];
      hidden |= u32{!kept && Range{0, drafts}.contains(draft)} << (2 * group + i);
    }
  }
  if (queries > drafts) hidden = ~0U;
#pragma unroll
  for (int n = 0; n < kCount / 2; ++n) {
    if (hidden >> n & 1) x[fragment::index(half, n)] = queries > drafts ? kNaN : kMinusInfinity;
  }
}

// For a product whose rows are keys, with kQueries columns. It keeps everything until it is fetched.
template <int kQueries>
class KeyBits {
 public:
  ONCHIP_INLINE KeyBits() {
#pragma unroll
    for (int word = 0; word < kWords; ++word) bits_[word] = ~0U;
  }

  // `first_key` is the warp's.
  ONCHIP_INLINE void fetch(const PreparedMask& mask, i64 plane, int first_query, int first_key) {
    const int lane = ptx::lane_here();
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int query = first_query + 64 * word + 2 * lane;
      const u32 pair = __byte_perm(mask.bits_from(mask.row(plane, query), first_key),
                                   mask.bits_from(mask.row(plane, query + 1), first_key), 0x5410);
      bits_[word] = 0;
#pragma unroll
      for (int group = 0; group < min(kQueries / 8 - 8 * word, 8); ++group) {
        // Two queries by two keys, one in each byte.
        const u32 four = __shfl_sync(ptx::kAllLanes, pair, 4 * group + lane % 4) >> lane / 4 & 0x01010101;
        bits_[word] |= four << group;
      }
    }
  }

  ONCHIP_INLINE bool keeps(int i) const {
    return (bits_[i / 32] & 1U << (i % 2 * 16 + fragment::half(i) * 8 + i / 4 % 8)) != 0;
  }

  ONCHIP_INLINE void hide(float (&x)[kQueries / 2], float hidden) const {
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i) {
      if (!keeps(i)) x[i] = hidden;
    }
  }

 private:
  static constexpr int kWords = ceil_div(kQueries, 64);

  u32 bits_[kWords];
};

}  // namespace onchip
