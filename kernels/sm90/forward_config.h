// What a forward kernel is specialised on.
#pragma once

#include "common/score.h"
#include "common/tile_shape.h"

namespace onchip {

inline constexpr int kRowOffsetBytes = 16;

struct ForwardTiling {
  int warpgroups = 2;  // consumers; each owns 64 rows
  int keys = 128;      // in a block
  int q_stages = 1;
  int kv_stages = 2;
  int held_columns = 0;  // of Q, kept in registers
  bool take_turns = true;

  bool operator==(const ForwardTiling&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int rows() const { return warpgroups * kWarpgroupRows; }
  [[nodiscard]] ONCHIP_CONSTEXPR int threads() const { return (warpgroups + 1) * kWarpgroupThreads; }
};

// Where K and V come from, if not from 16-bit tensors.
struct KeySource {
  int scale_keys = 0;  // block-scaled FP8 operands, Q too, with this many keys to a scale
  bool paged = false;
  bool fp8_cache = false;  // pages of E4M3, which the loaders widen

  bool operator==(const KeySource&) const = default;
};

struct ForwardConfig {
  int dtype = kBFloat16;
  int depth = 128;  // the head dimension of Q and K, rounded up to 16
  int v_dim = 128;
  bool aligned_out = true;
  bool chunked = false;
  KeySource source;
  ScoreKind score;
  ForwardTiling tiling;

  bool operator==(const ForwardConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int v_columns() const { return round_up(v_dim, 16); }

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    return tiling.q_stages * tile_bytes(tiling.rows(), depth) +
           tiling.kv_stages * (tile_bytes(tiling.keys, depth) + tile_bytes(tiling.keys, v_dim)) +
           4 * tiling.warpgroups * kStagingBytes + round_up(tiling.rows() * kRowOffsetBytes, 1024) + kControlBytes;
  }
};

}  // namespace onchip
