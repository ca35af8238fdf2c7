// The forward kernel's shared memory.
#pragma once

#include "common/buffers.cuh"
#include "common/forward_rows.cuh"
#include "common/store.cuh"
#include "sm80/common/bias.cuh"
#include "sm80/common/scheduler.cuh"
#include "sm80/forward/params.h"

namespace onchip::sm80 {

inline constexpr ForwardConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
inline constexpr ScoreKind kScore = kConfig.score;
inline constexpr int kWarps = kConfig.tiling.warps;
inline constexpr int kThreads = kConfig.threads();
inline constexpr int kRows = kConfig.rows();
inline constexpr int kKeys = kConfig.tiling.keys;
inline constexpr int kTall = kConfig.tiling.warp_rows / kUnit;
inline constexpr int kSharers = kConfig.sharers();
inline constexpr int kColumns = kConfig.warp_columns();
inline constexpr bool kVInK = kConfig.v_in_k;
inline constexpr bool kIndexed = kConfig.indexed();
inline constexpr bool kBiased = kScore.bias != 0;

static_assert(kSharers == 1 || kTall == 1);

using WarpRows = ForwardRows<ForwardParams, kScore, kConfig.chunked, kKeys>;

struct QueryTile : ForwardTile {
  bool has_bad_bounds;  // its sequence's length or offsets are out of range
};

struct ForwardShared {
  Tile<kRows, kConfig.depth()> q;
  Tile<kKeys, kConfig.k_columns()> k[kVInK ? 2 : 1];
  [[no_unique_address]] Buffers<Tile<kKeys, kConfig.v_columns()>, kVInK ? 0 : 1> v;
  [[no_unique_address]] Buffers<BiasTile<Tile, kScore.bias, kRows, kKeys>, kBiased ? 1 : 0> bias;
  [[no_unique_address]] Buffers<float4[kKeys / 8][32], (kSharers - 1) * kWarps> half_scores;
  // The keys of the latest blocks under `indices`; negative where there is none.
  [[no_unique_address]] Buffers<int[kKeys], kIndexed ? ForwardConfig::kListedBlocks : 0> listed;
  Scheduler<QueryTile> scheduler;

  // Lies over the tiles, so every warp must be done with those.
  ONCHIP_INLINE Staging& staging(int warp) { return reinterpret_cast<Staging*>(this)[warp]; }
};

static_assert(sizeof(ForwardShared) <= kConfig.shared_bytes());
static_assert(kWarps * sizeof(Staging) <= tile_bytes(kRows + 2 * kKeys, kSlabColumns));

// Under `indices`, a block's id is its place in the list. Past the last block, this repeats it.
ONCHIP_INLINE ListedBlock block_of(const ForwardTile& tile, int number) {
  number = min(number, tile.blocks - 1);
  return kScore.mask ? tile.listed[number] : ListedBlock::of(tile.first_key + number * kKeys, false);
}

}  // namespace onchip::sm80
