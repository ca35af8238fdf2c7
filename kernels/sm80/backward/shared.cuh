// The backward kernel's shared memory.
#pragma once

#include "common/buffers.cuh"
#include "common/dropout.h"
#include "sm80/backward/params.h"
#include "sm80/common/bias.cuh"
#include "sm80/common/scheduler.cuh"

namespace onchip::sm80 {

inline constexpr BackwardConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
inline constexpr ScoreKind kScore = kConfig.score;
inline constexpr int kWarps = BackwardConfig::kWarps;
inline constexpr int kThreads = BackwardConfig::kThreads;
inline constexpr int kKeys = kConfig.tiling.keys;
inline constexpr int kRows = kConfig.tiling.rows;
inline constexpr int kStages = kConfig.tiling.stages;
inline constexpr bool kReloadsValues = kConfig.tiling.reloads_values;
inline constexpr int kDepth = kConfig.depth();
inline constexpr bool kIndexed = kConfig.indexed;
inline constexpr bool kMaskFunction = kScore.function.masks;
inline constexpr bool kBiased = kScore.bias != 0;

// Found anew at each use, or ptxas would hoist what follows from it out of the main loop, and spill.
ONCHIP_INLINE u32 warp_here() { return ptx::thread_here() / 32; }

struct KeyTile : BackwardTile {
  int token;  // under `indices`, whose list this is a part of
};

// One block of rows against the tile's keys. Its addresses are those of its first row.
struct alignas(16) Step {
  const u16 *q, *d_out;
  i64 facts_at;  // among the deltas and the RowSoftmaxes
  i64 sums_row;  // see QuerySquares
  Row first;
  ListedBlock listed;  // its id is the block's number

  // The token is negative if the row does not exist.
  ONCHIP_INLINE Row row(const BackwardWork& work, const KeyTile& tile, int index) const {
    if constexpr (!kIndexed) return {first.token + index, first.head};
    return {first.head + index < tile.first_head + work.tile_heads ? first.token : -1, first.head + index};
  }

  // The rows that exist.
  ONCHIP_INLINE Range rows(const BackwardWork& work, const KeyTile& tile) const {
    return kIndexed ? Range{0, tile.first_head + work.tile_heads - first.head} : Range{-first.token, kMaxTokens};
  }
};

template <bool kOverlaid>
struct ValuesAndScores {
  Tile<kKeys, kConfig.v_columns()> v;
  Tile<kRows, 2 * kKeys> scores;  // P, and beside it dS
};

template <>
struct ValuesAndScores<true> {
  union {
    Tile<kKeys, kConfig.v_columns()> v;
    Tile<kRows, 2 * kKeys> scores;
  };
};

struct BackwardShared : ValuesAndScores<kReloadsValues> {
  Tile<kKeys, kDepth> k;
  Tile<kRows, kDepth> q[kStages];
  Tile<kRows, kConfig.v_columns()> d_out[kStages];
  [[no_unique_address]] Buffers<BiasTile<Tile, kScore.bias, kRows, kKeys>, kBiased ? kStages : 0> bias;
  Step steps[BackwardConfig::kPlannedSteps];
  RowSoftmax softmaxes[kRows];
  float deltas[kRows];
  [[no_unique_address]] Buffers<DropoutRow, kScore.dropout ? kRows : 0> dropout;
  [[no_unique_address]] Buffers<int, kIndexed ? kKeys : 0> listed;  // negative where there is no key
  Scheduler<KeyTile> scheduler;
};

static_assert(sizeof(BackwardShared) <= kConfig.shared_bytes());

}  // namespace onchip::sm80
