// What a forward kernel is specialised on.
#pragma once

#include "common/key_source.h"
#include "common/quantized.h"
#include "common/score_mod.h"
#include "sm90/common/shape.h"

namespace onchip {

inline constexpr int kRowOffsetBytes = 16;

struct ForwardTiling {
  int warpgroups = 2;  // consumers; each owns 64 rows
  int keys = 128;      // in a block
  int q_stages = 1;
  int kv_stages = 2;
  int held_columns = 0;  // of Q, kept in registers
  bool ping_pong = true;
  int bias_stages = 2;

  bool operator==(const ForwardTiling&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int rows() const { return warpgroups * kWarpgroupRows; }
};

struct ForwardConfig {
  static constexpr KernelId kKernel{"forward", "sm90/forward/forward.cuh"};

  int dtype = kBFloat16;  // of Q, unless that is quantised, and of a 16-bit output
  int depth = 128;        // the head dimension of Q and K, rounded up to 32 bytes
  int v_dim = 128;
  bool aligned_out = true;
  bool chunked = false;
  KeySource source;
  ScoreKind score;
  ForwardTiling tiling;
  int halves = 1;  // CTAs that share the channels of a head; the dims above are those of one

  bool operator==(const ForwardConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int v_columns() const { return round_up(v_dim, 16); }

  [[nodiscard]] ONCHIP_CONSTEXPR bool fp8() const { return source.format == kBlockScaledFp8; }
  // The rows of a block of K in shared memory.
  [[nodiscard]] ONCHIP_CONSTEXPR int key_rows() const { return fp8() ? kQuantizedBlockRows : tiling.keys; }
  [[nodiscard]] ONCHIP_CONSTEXPR int tile_columns() const { return fp8() ? depth / 2 : depth; }
  [[nodiscard]] ONCHIP_CONSTEXPR int p_registers() const { return tiling.keys / (fp8() ? 8 : 4); }
  [[nodiscard]] ONCHIP_CONSTEXPR int producers() const { return source.gathered() ? 2 : 1; }
  [[nodiscard]] ONCHIP_CONSTEXPR int cluster_ctas() const { return halves; }
  [[nodiscard]] ONCHIP_CONSTEXPR int threads() const { return (producers() + tiling.warpgroups) * kWarpgroupThreads; }

  [[nodiscard]] ONCHIP_CONSTEXPR int consumer_registers() const {
    if (source.gathered()) return 208;
    return tiling.warpgroups == 3 ? 160 : 232;
  }

  // For each consumer warp. They also hold its promoted accumulators in FP8, or the other half's part of its scores.
  [[nodiscard]] ONCHIP_CONSTEXPR int staging_buffers() const {
    if (halves > 1) return ceil_div(swapped_bytes(tiling.keys), kStagingBytes);
    return fp8() ? ceil_div(v_dim, kSlabColumns) : 1;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    const int v_bytes = fp8() ? round_up(tiling.keys * v_columns(), 1024) : tile_bytes(tiling.keys, v_dim);
    return tiling.q_stages * tile_bytes(tiling.rows(), tile_columns()) +
           tiling.kv_stages * (tile_bytes(key_rows(), tile_columns()) + v_bytes) +
           tiling.bias_stages * tile_bytes(tiling.rows(), tiling.keys * bias_width(score.bias)) +
           4 * tiling.warpgroups * staging_buffers() * kStagingBytes + round_up(tiling.rows() * kRowOffsetBytes, 1024) +
           (fp8() ? 8 * kWarpgroupThreads * tiling.warpgroups : 0) + kControlBytes;
  }
};

}  // namespace onchip
