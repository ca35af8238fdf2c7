// What a backward kernel is specialised on.
#pragma once

#include "common/backward_work.h"
#include "common/score_mod.h"
#include "sm90/common/shape.h"

namespace onchip {

static_assert(kBackwardKeys == 2 * kWarpgroupRows, "two consumer warpgroups share the keys of a tile");

struct BackwardTiling {
  int rows = 64;  // queries in a block
  int q_stages = 2;
  int d_out_stages = 2;
  int d_q_buffers = 1;      // 0: dQ goes from registers straight to global memory
  int held_keys = 0;        // columns of K kept in registers
  int value_parts = 1;      // the product for dV goes out in this many parts; more need fewer registers
  bool row_terms = false;   // see RowTerms
  bool own_staging = true;  // if not, dK and dV leave through a buffer of dS or of V
  int bias_stages = 2;
  // The consumers compute dQ, a slab each, for which they must wait for each other; the second takes a lone slab.
  // Otherwise dQ has a warpgroup of its own, which leaves the consumers fewer registers.
  bool lockstep = false;
  bool centred_copy = false;  // of K; see KeyCentres

  bool operator==(const BackwardTiling&) const = default;
};

struct BackwardConfig {
  static constexpr KernelId kKernel{"backward", "sm90/backward/backward.cuh"};
  static constexpr int kProducerRegisters = 40;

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
  int halves = 1;  // CTAs that share the channels of a head; the dims above are those of one

  bool operator==(const BackwardConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int depth() const { return round_up(head_dim, 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int v_columns() const { return round_up(v_dim, 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int slabs() const { return ceil_div(head_dim, kSlabColumns); }

  [[nodiscard]] ONCHIP_CONSTEXPR bool has_query_warpgroup() const { return for_keys && !tiling.lockstep; }
  [[nodiscard]] ONCHIP_CONSTEXPR int cluster_ctas() const { return halves; }
  [[nodiscard]] ONCHIP_CONSTEXPR int threads() const { return (has_query_warpgroup() ? 4 : 3) * kWarpgroupThreads; }

  // A score that is not linear weighs dS by its derivative, and then nobody knows what dS should add up to.
  [[nodiscard]] ONCHIP_CONSTEXPR bool centres_keys() const { return for_keys && !score.nonlinear(); }
  [[nodiscard]] ONCHIP_CONSTEXPR bool sums_rows() const { return centres_keys() && !tiling.centred_copy; }

  // ptxas keeps 26 of a thread's registers from wgmma.
  [[nodiscard]] ONCHIP_CONSTEXPR int query_registers() const { return round_up(tiling.rows / 2 + 26, 8); }
  [[nodiscard]] ONCHIP_CONSTEXPR int consumer_registers() const {
    return has_query_warpgroup() ? (512 - kProducerRegisters - query_registers()) / 16 * 8 : 232;
  }

  // S and dP, as far as this pass has them.
  [[nodiscard]] ONCHIP_CONSTEXPR int inbox_bytes() const { return swapped_bytes(tiling.rows) * (for_keys ? 2 : 1); }

  // For each consumer warp. They are also its inbox for the other half's products.
  [[nodiscard]] ONCHIP_CONSTEXPR int staging_buffers() const {
    if (halves > 1) return ceil_div(inbox_bytes(), kStagingBytes);
    return tiling.own_staging ? 1 : 0;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    const int rows = tiling.rows;
    const int for_both = tile_bytes(kBackwardKeys, head_dim) + tiling.q_stages * tile_bytes(rows, head_dim) +
                         tiling.d_out_stages * tile_bytes(rows, v_dim) + 8 * staging_buffers() * kStagingBytes;
    const int for_d_q = 2 * tile_bytes(rows, kBackwardKeys) + tiling.d_q_buffers * 2 * tile_bytes(rows, head_dim) +
                        (tiling.centred_copy ? tile_bytes(kBackwardKeys, head_dim) : 0);
    const int bias = tiling.bias_stages * tile_bytes(rows, kBackwardKeys * bias_width(score.bias));
    const int row_facts = tiling.q_stages * (rows * (score.dropout || tiling.row_terms ? 16 : 8) + 32);
    const int constants = (tiling.row_terms ? 256 : 0) + (sums_rows() ? 8 * rows + 128 : 0);
    const int tiles_and_barriers = (has_query_warpgroup() ? 832 : 704) + (halves - 1) * 64;
    return for_both + bias + (for_keys ? tile_bytes(kBackwardKeys, v_dim) + for_d_q : 0) +
           round_up(row_facts + constants + tiles_and_barriers, 1024);
  }
};

}  // namespace onchip
