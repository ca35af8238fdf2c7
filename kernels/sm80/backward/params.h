// The configs and arguments of the backward kernels on mma.sync.
#pragma once

#include "common/bias_gradient_work.h"
#include "common/forward_work.h"
#include "common/key_lists.h"
#include "portable/backward/params.h"
#include "sm80/common/mask_params.h"

namespace onchip::sm80 {

struct BackwardTiling {
  int keys = 128;  // in a tile; a power of two, as is `rows`
  int rows = 64;   // in a block
  int stages = 2;  // of Q, dO and a bias
  // P and dS take the place of V, which each step loads again. A small shared memory then holds twice the step.
  bool reloads_values = false;

  bool operator==(const BackwardTiling&) const = default;
};

struct BackwardConfig {
  static constexpr KernelId kKernel{"backward_sm80", "sm80/backward/backward.cuh"};
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kPlannedSteps = 16, kStepBytes = 48;

  int dtype = kBFloat16;
  int head_dim = 128;
  int v_dim = 128;
  bool aligned_out = true;
  bool chunked = false;
  bool indexed = false;  // then a tile is a part of one token's list, and its rows are that token's heads
  ScoreKind score;
  BackwardTiling tiling;

  bool operator==(const BackwardConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int depth() const { return round_up(head_dim, 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int v_columns() const { return round_up(v_dim, 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int slabs() const { return ceil_div(head_dim, kSlabColumns); }

  // Keys that no query lists must not be read, so there is no sample to take a centre from.
  [[nodiscard]] ONCHIP_CONSTEXPR bool centres_keys() const { return !score.nonlinear() && !indexed; }

  // For dK and dV, a warp has up to 32 keys, and the warps with the same keys take turns at the units of 16 columns.
  [[nodiscard]] ONCHIP_CONSTEXPR int warp_keys() const { return min(tiling.keys, 32); }
  [[nodiscard]] ONCHIP_CONSTEXPR int column_warps() const { return kWarps * warp_keys() / tiling.keys; }
  [[nodiscard]] ONCHIP_CONSTEXPR int warp_columns(int dim) const { return 16 * ceil_div(dim, 16 * column_warps()); }

  // A thread's elements of dK, dV, S and dP.
  [[nodiscard]] ONCHIP_CONSTEXPR int sum_registers() const {
    return warp_keys() * (warp_columns(head_dim) + warp_columns(v_dim)) / 32 +
           2 * max(tiling.rows * tiling.keys / kThreads, 8);
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    const auto [keys, rows, stages, reloads_values] = tiling;
    const int values = tile_bytes(keys, v_dim), scores = tile_bytes(rows, 2 * keys);
    const int stage =
        tile_bytes(rows, head_dim) + tile_bytes(rows, v_dim) + tile_bytes(rows, keys * bias_width(score.bias));
    const int rest =
        rows * (score.dropout ? 20 : 12) + (indexed ? 4 * keys : 0) + kPlannedSteps * kStepBytes + kSchedulerBytes;
    return tile_bytes(keys, head_dim) + (reloads_values ? max(values, scores) : values + scores) + stages * stage +
           round_up(rest, 128);
  }
};

// The float32 sums of dQ. A row is a token of a head.
//
// They lie in squares of 8 rows by 8 columns, even rows first. The 32 lanes of one reduction hold 8 columns of every
// other row, and so reach one line or two.
struct QuerySquares {
  // Rows and columns that do not exist add zeros, which needs no branch. So the sums have a margin on both sides.
  static ONCHIP_CONSTEXPR i64 margin_floats(int depth) { return 128 * i64{depth} + 4096; }

  float* data = nullptr;
  i64 token_step = 0;  // in rows
  i64 head_step = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR i64 row(i64 token, int head) const { return token * token_step + head * head_step; }

  // Of the row's first column. Each 8 columns on are 64 floats on, and each 8 rows on 8 * depth.
  template <typename Index>
  static ONCHIP_CONSTEXPR Index offset(Index row, int depth) {
    return (row >> 3) * 8 * depth + ((row & 1) * 4 + (row & 7) / 2) * 8;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR float* of(i64 row, int depth) const { return data + offset(row, depth); }
};

struct BackwardParams {
  BackwardWork work;
  u32* tickets = nullptr;  // the next tile's number
  View q, k, v, d_out;
  KeyLists lists;
  QuerySquares d_q;
  // Under `deterministic`, for each head and block, how many tiles have added to it.
  u32* turns = nullptr;
  i64 turns_per_head = 0;
  KeyCentres centres;
  View delta;
  const RowSoftmax* softmaxes = nullptr;  // laid out like delta
  View d_k, d_v;
  i64 d_k_split_stride = 0;  // each split writes a part of its own
  i64 d_v_split_stride = 0;
  bool accumulate = false;
  float scale = 1;
  ScoreParams score;
  DropoutParams dropout;
  MaskParams masks;
};

struct RoundQueriesConfig {
  static constexpr KernelId kKernel{"round_queries", "sm80/backward/round_queries.cuh"};

  bool aligned = true;

  bool operator==(const RoundQueriesConfig&) const = default;
};

struct RoundQueriesParams {
  static constexpr int kThreads = 256;
  static constexpr int kColumns = 8;  // that a thread writes

  QuerySquares sums;
  View d_q, d_lse;
  PostprocessParams::Sinks rows;
  Sequences sequences;
  KeyCentres centres;
  Divisor group_heads;
  Divisor row_threads;
  i64 row_count = 0;
  int heads = 0;
  int dim = 0;
  float scale = 1;
  bool accumulate = false;

  [[nodiscard]] ONCHIP_CONSTEXPR int cta_rows() const { return row_threads.floor(kThreads); }
};

struct BiasGradientConfig {
  static constexpr KernelId kKernel{"bias_gradient_sm80", "sm80/backward/bias_gradient.cuh"};
  static constexpr int kThreads = 2 * kBiasGradientRows;

  int dtype = kBFloat16;
  ScoreKind score;
  function::LearnedLoad load = {};  // if present, its tensor takes the place of the bias

  bool operator==(const BiasGradientConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    return tile_bytes(kBiasGradientRows + kBiasGradientKeys, kSlabColumns) +
           tile_bytes(kBiasGradientRows, kBiasGradientKeys * max(bias_width(score.bias), 1));
  }
};

struct BiasGradientParams {
  View q, k, v, d_out;
  MaskParams masks;
  BiasGradientWork work;
  CapturedSums captured;
  Sequences sequences;
  int heads = 0;
  Visibility visibility;
  Divisor group_heads;
  int head_dim = 0;
  int v_dim = 0;
  View delta, result;
  const RowSoftmax* softmaxes = nullptr;  // laid out like delta
  i64 part_stride = 0;
  bool aligned = false;  // the result has whole, dense rows that start and end on 8 elements
  bool accumulate = false;
  ScoreParams score;
  DropoutParams dropout;
};

}  // namespace onchip::sm80
