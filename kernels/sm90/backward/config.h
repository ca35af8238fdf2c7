// What a backward kernel is specialised on.
#pragma once

#include "common/backward_work.h"
#include "common/score_mod.h"
#include "sm90/common/shape.h"

namespace onchip {

static_assert(kBackwardKeys == 2 * kWarpgroupRows, "two consumer warpgroups share the keys of a tile");
inline constexpr int kBackwardThreads = 3 * kWarpgroupThreads;
inline constexpr int kBackwardConsumerRegisters = 232;

struct BackwardTiling {
  int rows = 64;  // queries in a block
  int q_stages = 2;
  int d_out_stages = 2;
  int d_q_buffers = 1;      // 0: dQ goes from registers straight to global memory
  int held_keys = 0;        // columns of K kept in registers
  int value_parts = 1;      // the product for dV goes out in this many parts; more need fewer registers
  bool own_staging = true;  // if not, dK and dV leave through a buffer of dS or of V
  bool ping_pong = false;
  // The second warpgroup alone computes dQ, of one slab. The first then runs half a step ahead instead of in lockstep,
  // and the two no longer want the exponential unit at the same time.
  bool lone_d_q = false;
  int bias_stages = 2;

  bool operator==(const BackwardTiling&) const = default;
};

struct BackwardConfig {
  static constexpr KernelId kKernel{"backward", "sm90/backward/backward.cuh"};

  int dtype = kBFloat16;
  int head_dim = 128;
  int v_dim = 128;
  bool aligned_out = true;
  bool chunked = false;
  // Wide heads take two passes, one for dV and one for dK, since both gradients of 128 keys do not fit in registers.
  bool for_values = true;  // dV
  bool for_keys = true;    // dK and dQ
  ScoreKind score;
  BackwardTiling tiling;

  bool operator==(const BackwardConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int depth() const { return round_up(head_dim, 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int v_columns() const { return round_up(v_dim, 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int slabs() const { return ceil_div(head_dim, kSlabColumns); }

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    const int rows = tiling.rows;
    const int for_both = tile_bytes(kBackwardKeys, head_dim) + tiling.q_stages * tile_bytes(rows, head_dim) +
                         tiling.d_out_stages * tile_bytes(rows, v_dim) + (tiling.own_staging ? 8 * kStagingBytes : 0);
    const int d_scores = 2 * tile_bytes(rows, kBackwardKeys);
    const int d_queries = tiling.d_q_buffers * 2 * tile_bytes(rows, head_dim);
    const int row_facts = tiling.q_stages * (rows * (score.dropout ? 16 : 8) + 16);
    const int bias = tiling.bias_stages * tile_bytes(rows, kBackwardKeys * bias_width(score.bias));
    return for_both + bias + (for_keys ? tile_bytes(kBackwardKeys, v_dim) + d_scores + d_queries : 0) +
           round_up(row_facts + kControlBytes - 128, 1024);
  }
};

}  // namespace onchip
