// The append kernel's config and argument.
#pragma once

#include "common/key_source.h"
#include "common/sequences.h"

namespace onchip {

struct AppendConfig {
  static constexpr KernelId kKernel{"append", "portable/append/append.cuh"};

  int dtype = kBFloat16;  // of the new tokens
  bool fp8_cache = false;
  bool exponent_scales = false;  // block scales may be E8M0
  bool int8_cache = false;
  bool offset_keys = false;

  bool operator==(const AppendConfig&) const = default;
};

struct AppendParams {
  static constexpr int kWarps = 4;
  static constexpr int kRowsPerLane = 4;
  static constexpr int kLaneChannels = 8;
  static constexpr int kWarpChannels = 32 * kLaneChannels;

  // A warp moves some heads of one token of one of these; of a wider row than it holds, only one span.
  struct Tensor {
    View from, to, scales;
    int heads = 0;
    int dim = 0;
    int log2_row_lanes = 0;  // the lanes that share a row
    int first_warp = 0;      // among those of a token
    Divisor spans;
    int stored_dim = 0;        // the channels that go to `to`; the others go to the rotary cache
    int log2_scale_lanes = 0;  // the lanes that share a dynamic or a block scale

    [[nodiscard]] ONCHIP_CONSTEXPR int heads_at_once() const { return 32 >> log2_row_lanes; }
    [[nodiscard]] ONCHIP_CONSTEXPR int heads_per_warp() const { return kRowsPerLane * heads_at_once(); }
  };

  struct Rotary {
    View cos, sin, positions;
    int length = 0;  // of the tables
    int pairs = 0;
    int offset = 0;  // the rotated channels lie in one span
    bool interleaved = false;
  };

  Tensor q, k, v;
  View rope_cache;
  KeyOffset k_offset;
  float k_gain = 1;         // of the rotation in an INT8 cache
  View slots;               // if present, in place of the lengths and the table
  bool wide_slots = false;  // int64
  Rotary rotary;
  Sequences sequences;  // the new tokens are their queries
  Pages pages;
  bool dynamic_scales = false;  // or block scales
  Divisor tokens;               // of a sequence, or of all when packed
  Divisor token_warps;
  int warps = 0;
};

}  // namespace onchip
