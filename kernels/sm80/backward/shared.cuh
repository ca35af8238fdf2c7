// The backward kernel's shared memory, and the steps of a tile.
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
inline constexpr bool kBiased = kScore.bias != 0;

struct KeyTile : BackwardTile {
  int token;  // under `indices`, whose list this is a part of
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
  RowSoftmax softmaxes[kRows];
  float deltas[kRows];
  [[no_unique_address]] Buffers<DropoutRow, kScore.dropout ? kRows : 0> dropout;
  [[no_unique_address]] Buffers<int, kIndexed ? kKeys : 0> listed;  // negative where there is no key
  Scheduler<KeyTile> scheduler;
};

static_assert(sizeof(BackwardShared) <= kConfig.shared_bytes());

// One block of rows against the tile's keys.
struct Step {
  int block;
  Row first;
  bool partial;  // under a dense mask

  // It has no rows, so the loads for the step after the last need no branch.
  static ONCHIP_INLINE Step none() { return {0, {-kRows, kIndexed ? kMaxTokens : 0}, false}; }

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

// Counts a tile's steps: its blocks, and within each its heads.
struct StepCounter {
  int visit = 0;
  int head = 0;

  ONCHIP_INLINE bool is_within(const KeyTile& tile) const { return visit < tile.blocks; }

  ONCHIP_INLINE StepCounter next(const BackwardWork& work) const {
    return kIndexed || head + 1 == work.tile_heads ? StepCounter{visit + 1, 0} : StepCounter{visit, head + 1};
  }

  ONCHIP_INLINE Step step_or_none(const BackwardWork& work, const KeyTile& tile) const {
    const Step found = StepCounter{min(visit, tile.blocks - 1), head}.step(work, tile);
    return is_within(tile) ? found : Step::none();
  }

  ONCHIP_INLINE Step step(const BackwardWork& work, const KeyTile& tile) const {
    if constexpr (kIndexed) return {visit, {tile.token, tile.first_head + visit * kRows}, false};
    const ListedBlock listed =
        kScore.mask ? tile.listed[visit] : ListedBlock::of(tile.first_block + visit * tile.stride, false);
    return {listed.id(),
            {tile.sequence.lengths.queries - (listed.id() + 1) * kRows, tile.first_head + head},
            listed.partial()};
  }
};

}  // namespace onchip::sm80
