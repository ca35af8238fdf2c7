// The config and argument of the kernel that copies long prefills' keys out of a cache that TMA cannot read.
#pragma once

#include "common/key_source.h"
#include "common/sequences.h"

namespace onchip {

inline constexpr int kUnpagedRunKeys = 16;

struct UnpageConfig {
  static constexpr KernelId kKernel{"unpage", "portable/unpage/unpage.cuh"};

  int dtype = kBFloat16;  // of Q, and so of the copy
  CacheFormat format = kPlainCache;
  int head_dim = 0;
  int v_dim = 0;
  bool offset_keys = false;

  bool operator==(const UnpageConfig&) const = default;
};

// Which keys are copied. The copy is a paged cache again: its pages are runs of keys, and those of a sequence follow
// one another. Sequences get room in the order of the batch, until none is left.
struct UnpageWork {
  Sequences sequences;
  Visibility visibility;
  int least_queries = 1;  // that repay a copy
  int room = 0;           // in runs

  // The runs of a sequence that some query sees, counted from its first key. None if it is not to be copied.
  [[nodiscard]] ONCHIP_INLINE Range runs_of(Lengths lengths) const {
    if (lengths.queries < least_queries) return {};
    const Range runs{visibility.first_seen(lengths) / kUnpagedRunKeys, ceil_div(lengths.keys, kUnpagedRunKeys)};
    return runs.size() <= room ? runs : Range{};
  }
};

// The page table of the copy, and how a packed batch is divided between the forward launches.
struct UnpagedTables {
  // The page table is 0, 1, 2 ..., with a stride of 1 between its rows. So a sequence's row is the page that its key 0
  // would have, which is negative if enough keys before its window are left out.
  int* counting = nullptr;
  int* table_rows = nullptr;
  // Each sequence has its length in one of these, and -1 in the other.
  int* copied_lengths = nullptr;
  int* other_lengths = nullptr;
};

struct UnpageParams {
  static constexpr int kThreads = 256;
  static constexpr int kCtasPerSm = 4;

  UnpageWork work;
  Pages pages;
  StoredRows k, v;
  bool static_scales = false;
  bool has_score_function = false;
  Divisor kv_heads;
  UnpagedTables tables;
  u16* k_copy = nullptr;  // [runs, kv_heads, kUnpagedRunKeys, dim]
  u16* v_copy = nullptr;
};

}  // namespace onchip
