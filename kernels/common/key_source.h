// Where a kernel finds K and V, and how they are stored.
#pragma once

#include "common/divisor.h"
#include "common/view.h"

namespace onchip {

enum KeyLayout : u8 {
  kContiguousKeys,
  kPagedKeys,
  kSmallPages,   // too small to be worth a bulk copy each
  kIndexedKeys,  // each query lists its own, from pages or not
};

enum CacheFormat : u8 {
  kPlainCache,        // the type of Q
  kStaticFp8Cache,    // E4M3, with a scale for each sequence and head
  kDynamicFp8Cache,   // E4M3, with a scale for each token and head
  kLatentFp8Cache,    // E4M3, with a scale for each 128 channels of a token; any rotary channels lie apart
  kMicroscaledCache,  // E4M3, with a scale of either type for each block of a token's channels, as in MXFP8
  kInt8Cache,         // see int8_cache.h
};

struct KeySource {
  KeyLayout layout = kContiguousKeys;
  CacheFormat format = kPlainCache;
  u16 rope_dim = 0;          // the last channels of K, if they have a cache of their own
  bool offset_keys = false;  // a key is what the cache holds plus a vector for its head

  bool operator==(const KeySource&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR bool paged() const { return layout != kContiguousKeys; }
  // A byte a number, in E4M3 or INT8.
  [[nodiscard]] ONCHIP_CONSTEXPR bool eight_bit_cache() const {
    return format == kStaticFp8Cache || format == kDynamicFp8Cache || format == kLatentFp8Cache ||
           format == kMicroscaledCache || format == kInt8Cache;
  }
  [[nodiscard]] ONCHIP_CONSTEXPR bool token_scales() const {
    return format == kDynamicFp8Cache || format == kInt8Cache;
  }
  // For the kernels that tell static scales from dynamic ones at run time.
  [[nodiscard]] ONCHIP_CONSTEXPR CacheFormat either_scales() const {
    return format == kStaticFp8Cache ? kDynamicFp8Cache : format;
  }
  // A token has at most one scale, which is all that its numbers need, and all its channels lie together.
  [[nodiscard]] ONCHIP_CONSTEXPR bool is_usual() const {
    return format != kMicroscaledCache && format != kInt8Cache && rope_dim == 0 && !offset_keys;
  }
  // Threads must fetch the keys one by one, to find or to convert them.
  [[nodiscard]] ONCHIP_CONSTEXPR bool gathered() const {
    return layout == kSmallPages || layout == kIndexedKeys || eight_bit_cache();
  }
};

// What the device holds is not trusted: lengths are clamped, and a bad page number becomes -1.
struct Pages {
  const int* table = nullptr;  // null: sequence i has page i alone
  const int* lengths = nullptr;
  i64 table_stride = 0;  // from one sequence to the next
  i64 entry_stride = 0;
  i64 lengths_stride = 0;
  int count = 0;     // pages in the cache
  int capacity = 0;  // the most tokens that the table can give a sequence
  Divisor size;      // tokens in a page

  [[nodiscard]] ONCHIP_INLINE int stated_length(int sequence) const { return lengths[sequence * lengths_stride]; }
  [[nodiscard]] ONCHIP_INLINE int length(int sequence) const { return clamped(stated_length(sequence), 0, capacity); }

  // `index` must be that of a token below the capacity.
  [[nodiscard]] ONCHIP_INLINE int entry(int sequence, int index) const {
    return table == nullptr ? sequence : table[sequence * table_stride + index * entry_stride];
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int checked(int page) const { return page >= 0 && page < count ? page : -1; }
};

// What the numbers of an 8-bit cache are multiplied by. Both are absent, and stand for 1, or neither is.
struct CacheScales {
  View k, v;  // the batch is the page if `dynamic`, and else the sequence
  bool dynamic = false;
};

// What is added to every key of a cache: float32 [kv_heads, dim], whose rows a GPU reads 16 bytes at a time.
struct KeyOffset {
  const float* data = nullptr;
  i64 head_stride = 0;

  static ONCHIP_INLINE KeyOffset of(const View& view) { return {view.as<const float>(), view.head_stride}; }
  [[nodiscard]] ONCHIP_CONSTEXPR const float* at(int kv_head, int channel) const {
    return data + kv_head * head_stride + channel;
  }
};

// K or V.
struct StoredRows {
  View numbers;                  // the batch is the page, or else the origin: see Sequence
  View scales;                   // of an 8-bit cache
  int log2_scaled_channels = 0;  // of a block scale
  KeyOffset offset = {};
};

}  // namespace onchip
