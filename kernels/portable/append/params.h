// The append kernel's config and argument.
#pragma once

#include "common/key_source.h"
#include "common/sequences.h"

namespace onchip {

struct AppendConfig {
  static constexpr KernelId kKernel{"append", "portable/append/append.cuh"};

  int dtype = kBFloat16;  // of the new tokens
  bool fp8_cache = false;

  bool operator==(const AppendConfig&) const = default;
};

struct AppendParams {
  static constexpr int kWarps = 4;
  static constexpr int kRowsPerLane = 4;
  static constexpr int kLaneChannels = 8;

  // A warp moves some heads of one token of one of these.
  struct Tensor {
    View from, to, scales;
    int heads = 0;
    int dim = 0;
    int log2_row_lanes = 0;  // the lanes that share a row
    int first_warp = 0;      // among those of a token

    [[nodiscard]] ONCHIP_CONSTEXPR int heads_at_once() const { return 32 >> log2_row_lanes; }
    [[nodiscard]] ONCHIP_CONSTEXPR int heads_per_warp() const { return kRowsPerLane * heads_at_once(); }
  };

  struct Rotary {
    View cos, sin, positions;
    int length = 0;  // of the tables
    int pairs = 0;
    bool interleaved = false;
  };

  Tensor q, k, v;
  Rotary rotary;
  Sequences sequences;  // the new tokens are their queries
  Pages pages;
  bool dynamic_scales = false;
  Divisor tokens;  // of a sequence, or of all when packed
  Divisor token_warps;
  int warps = 0;
};

}  // namespace onchip
