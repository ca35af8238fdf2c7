// A thread's part of a mask, for one block. Few blocks are partial and their bits are few, so consumers read them from
// global memory themselves, while they wait for the block's product. Lanes share the reads.
#pragma once

#include "common/fragment.cuh"
#include "common/mask_test.cuh"

namespace onchip {

// The mask in a partial block of up to 128 keys. Heads, tokens and keys count from the block's first.
template <bool kOfFunction>
struct PartialBlock {
  MaskTest<kOfFunction> test;
  const StoredBits& stored;
  int bits_at;
  int first_head, first_token, first_key;

  // Bit i keeps `key + i`, for kCount bits that lie in one group of 32. With kStored, the block must not lack its bits.
  template <int kCount, bool kStored>
  ONCHIP_INLINE u32 bits(int head, int token, int key) const {
    if (kOfFunction && (kStored || bits_at != ListedBlock::kNoBits))
      return stored.row(bits_at, token, head)[key / 32U % StoredBits::kRowWords] >> key % 32U;
    return test.template bits<kCount>(first_head + head, first_token + token, first_key + key);
  }
};

template <bool kOfFunction, typename Params>
ONCHIP_INLINE PartialBlock<kOfFunction> partial_block(const Params& params, const Sequence& sequence, int bits_at,
                                                      int first_head, int first_token, int first_key) {
  return {
      mask_test<kOfFunction>(params, sequence), params.masks.lists.bits, bits_at, first_head, first_token, first_key};
}

// For a product whose rows are queries, with up to 128 keys.
class RowBits {
 public:
  template <bool kStored = false, typename Block>
  ONCHIP_INLINE void fetch(int half, const Block& block, int head, int token, int key = 0) {
    const u32 bits = block.template bits<32, kStored>(head, token, key + ptx::lane_here() % 4 * 32);
    if (half == 0) bits_[0] = bits;
    if (half == 1) bits_[1] = bits;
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

  // `key` is the warp's first.
  template <bool kStored, typename Block>
  ONCHIP_INLINE void fetch(const Block& block, int head, int key) {
    const int lane = ptx::lane_here();
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int query = 64 * word + 2 * lane;
      const u32 pair = __byte_perm(block.template bits<16, kStored>(head, query, key),
                                   block.template bits<16, kStored>(head, query + 1, key), 0x5410);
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
