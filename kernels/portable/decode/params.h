// The configs and arguments of the decode kernel and of those around it.
#pragma once

#include "common/key_source.h"
#include "common/mask_layout.h"
#include "common/score_mod.h"
#include "common/tile_shape.h"
#include "portable/decode/work.h"

namespace onchip {

inline constexpr int kDecodeWarpRows = 16;
inline constexpr int kDecodeRegisters = 255;  // at most

struct DecodeConfig {
  static constexpr KernelId kKernel{"decode", "portable/decode/decode.cuh", true};

  int dtype = kBFloat16;  // of Q
  KeySource source;
  ScoreKind score;
  int head_dim = 0;
  int v_dim = 0;
  int head_warps = 1;  // of a KV head; they share its keys, and each has its own rows
  int warps = 4;       // in a CTA
  int warp_keys = 32;  // that each warp loads in a step
  int stages = 2;

  bool operator==(const DecodeConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int row_bytes(int dim) const { return source.format == kPlainCache ? 2 * dim : dim; }
  [[nodiscard]] ONCHIP_CONSTEXPR int slabs(int dim) const { return ceil_div(row_bytes(dim), kSlabRowBytes); }
  [[nodiscard]] ONCHIP_CONSTEXPR int key_bytes() const { return (slabs(head_dim) + slabs(v_dim)) * kSlabRowBytes; }

  // A product takes 32 bytes of a row at a time.
  [[nodiscard]] ONCHIP_CONSTEXPR int padded(int dim) const { return round_up(dim, 32 / row_bytes(1)); }

  // The keys that a warp attends to at once. They lie in shared memory as slabs of K, slabs of V, and any scales.
  [[nodiscard]] ONCHIP_CONSTEXPR int block_keys() const { return head_warps > 1 && v_dim <= 192 ? 32 : warp_keys; }

  [[nodiscard]] ONCHIP_CONSTEXPR int bytes_of(int keys) const {
    return keys * (key_bytes() + (source.token_scales() ? 8 : 0));
  }

  // Columns of Q that stay in shared memory, because the output leaves too few registers.
  [[nodiscard]] ONCHIP_CONSTEXPR int parked_columns() const {
    const int held = padded(v_dim) > 192 ? 64 : padded(v_dim) > 128 ? 128 : 192;
    return padded(head_dim) <= held ? 0 : padded(head_dim) - held + (source.offset_keys ? 16 : 0);
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int parked_bytes() const { return 2 * kDecodeWarpRows * parked_columns(); }
  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    return warps * (stages * bytes_of(warp_keys) + parked_bytes());
  }
};

// A row of a part holds P V before normalisation. Its sum of exponentials is total * 2^offset.
struct alignas(8) PartSoftmax {
  float offset, total;
};

struct DecodeParts {
  PartList* lists = nullptr;
  PartSoftmax* softmaxes = nullptr;
  float* sums = nullptr;
};

struct DecodeParams {
  DecodeWork work;
  Pages pages;
  View q, k, v;
  CacheScales scales;
  ScoreParams score;
  DecodeParts parts;
  bool has_inputs = false;  // at its start: without PDL, or after a forward kernel that has waited for them
  bool lockstep = false;    // a CTA's KV heads, all of one worker, load each token together
  int prefetch_steps = 0;   // at least 1; for each KV head, under PDL
  TreeMask tree;
  KeyOffset k_offset;
};

struct DecodeCombineConfig {
  static constexpr KernelId kKernel{"decode_combine", "portable/decode/combine.cuh", true};

  bool operator==(const DecodeCombineConfig&) const = default;
};

struct DecodeCombineParams {
  static constexpr int kWarps = 4;
  static constexpr int kMostCtas = 8;  // that fit an SM's registers

  DecodeWork work;
  Pages pages;
  int combining_ctas = 0;  // any others check one sequence each
  DecodeParts parts;
  int columns = 0;     // of a row of sums
  int part_lanes = 0;  // that read one part, four columns each; a power of two
  Divisor slices;      // warps for a row
  Divisor row_warps;   // that divide a KV head's rows among them
  Divisor kv_heads;
  int heads = 0;
  int dim = 0;
  bool aligned_out = false;
  View out, lse, sinks;
  // The forward kernel's results for the shared prefixes: [splits, gathered tokens * heads, ...].
  const float* prefix_outs = nullptr;
  const float* prefix_lses = nullptr;
  int prefix_splits = 0;
  i64 prefix_rows = 0;
};

struct PrefixConfig {
  static constexpr KernelId kKernel{"prefix", "portable/decode/prefix.cuh"};

  bool lays_out = false;  // the second launch: the first finds the groups, and this makes a batch of them

  bool operator==(const PrefixConfig&) const = default;
};

struct PrefixParams {
  static constexpr int kThreads = 256;
  static constexpr int kMaxSequences = 4096;  // each is compared with every other
  static constexpr int kLeastKeys = 512;      // that are worth sharing

  struct alignas(8) Match {
    int group, pages;
  };

  DecodeWork work;
  Pages pages;
  Match* matches = nullptr;
  SharedPrefix* prefixes = nullptr;

  // A packed batch for the forward kernel, with a sequence for each group and the rest empty.
  int* starts = nullptr;
  int* lengths = nullptr;
  int* table_rows = nullptr;
  View q, gathered;
  int gathered_tokens = 0;
  int heads = 0;
  int head_dim = 0;
};

}  // namespace onchip
