// What a forward kernel is specialised on.
#pragma once

#include "common/key_source.h"
#include "common/quantized.h"
#include "common/score_mod.h"
#include "sm90/common/shape.h"

namespace onchip {

inline constexpr int kRowOffsetBytes = 16;
inline constexpr int kSumColumns = 8;  // that follow E4M3 values, to sum P
inline constexpr int kWarpNotesBytes = 768;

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

  int dtype = kBFloat16;  // of Q, unless that has 8 bits, and of a 16-bit output
  int depth = 128;        // the head dimension of Q and K, rounded up to 32 bytes
  int v_dim = 128;
  bool aligned_out = true;
  bool chunked = false;
  KeySource source;
  ScoreKind score;
  ForwardTiling tiling;
  int halves = 1;  // CTAs that share the channels of a head; the dims above are those of one
  EightBits eight_bits = {};

  bool operator==(const ForwardConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR const char* file() const {
    return eight_bits.present() ? "sm90/forward/eight_bits.cuh" : kKernel.file;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int v_columns() const { return round_up(v_dim, 16); }

  // The rows of a block of K in shared memory.
  [[nodiscard]] ONCHIP_CONSTEXPR int key_rows() const {
    return eight_bits.has_centres() ? kQuantizedBlockRows : tiling.keys;
  }
  // One instruction on integers takes a multiple of 16 columns. The spare ones read whatever follows K, and are
  // ignored. Where they would not fit the registers, two instructions do the work.
  [[nodiscard]] ONCHIP_CONSTEXPR int score_columns() const {
    const bool has_room = tiling.warpgroups < 3 || v_columns() < 128;
    return round_up(key_rows(), eight_bits.type == kInt8 && has_room ? 16 : 8);
  }
  [[nodiscard]] ONCHIP_CONSTEXPR int sum_columns() const {
    return v_columns() + (eight_bits.present() ? kSumColumns : 0);
  }
  [[nodiscard]] ONCHIP_CONSTEXPR int tile_columns() const { return eight_bits.present() ? depth / 2 : depth; }
  [[nodiscard]] ONCHIP_CONSTEXPR int p_registers() const { return tiling.keys / (eight_bits.present() ? 8 : 4); }
  [[nodiscard]] ONCHIP_CONSTEXPR int producers() const { return source.gathered() ? 2 : 1; }
  [[nodiscard]] ONCHIP_CONSTEXPR int cluster_ctas() const { return halves; }
  [[nodiscard]] ONCHIP_CONSTEXPR int threads() const { return (producers() + tiling.warpgroups) * kWarpgroupThreads; }

  [[nodiscard]] ONCHIP_CONSTEXPR int consumer_registers() const {
    if (source.gathered()) return 208;
    return tiling.warpgroups == 3 ? 160 : 232;
  }

  // For each consumer warp. They also hold its promoted accumulators in 8 bits, or the other half's part of its scores.
  [[nodiscard]] ONCHIP_CONSTEXPR int staging_buffers() const {
    if (halves > 1) return ceil_div(swapped_bytes(tiling.keys), kStagingBytes);
    return eight_bits.present() ? ceil_div(v_dim, kSlabColumns) : 1;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    const int v_bytes =
        eight_bits.present() ? round_up(tiling.keys * sum_columns(), 1024) : tile_bytes(tiling.keys, v_dim);
    return tiling.q_stages * tile_bytes(tiling.rows(), tile_columns()) +
           tiling.kv_stages * (tile_bytes(key_rows(), tile_columns()) + v_bytes) +
           tiling.bias_stages * tile_bytes(tiling.rows(), tiling.keys * bias_width(score.bias)) +
           4 * tiling.warpgroups * staging_buffers() * kStagingBytes + round_up(tiling.rows() * kRowOffsetBytes, 1024) +
           (eight_bits.present() ? 4 * tiling.warpgroups * kWarpNotesBytes + kControlBytes : 0) + kControlBytes;
  }
};

}  // namespace onchip
