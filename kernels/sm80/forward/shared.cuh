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
inline constexpr EightBits kBits = kConfig.eight_bits;
inline constexpr bool kQuantized = kBits.present();
inline constexpr int kValueType = kQuantized ? kBFloat16 : kDtype;  // also of P
inline constexpr ScoreKind kScore = kConfig.score;
inline constexpr int kWarps = kConfig.tiling.warps;
inline constexpr int kThreads = kConfig.threads();
inline constexpr int kRows = kConfig.rows();
inline constexpr int kKeys = kConfig.tiling.keys;
inline constexpr int kTall = kConfig.tiling.warp_rows / kUnit;
inline constexpr int kHeld = kConfig.tiling.held_columns;
inline constexpr int kSharers = kConfig.sharers();
inline constexpr int kColumns = kConfig.warp_columns();
inline constexpr bool kVInK = kConfig.v_in_k;
inline constexpr bool kIndexed = kConfig.indexed();
inline constexpr bool kMaskFunction = kScore.function.masks;
inline constexpr bool kBiased = kScore.bias != 0;

static_assert(kSharers == 1 || kTall == 1);
static_assert(kHeld == 0 || (kHeld % kSlabColumns == 0 && kHeld < kConfig.head_dim && kSharers == 1 && kTall == 1));

using WarpRows = ForwardRows<ForwardParams, kScore, kConfig.chunked, kKeys>;

struct QueryTile : ForwardTile {
  bool has_bad_bounds;  // its sequence's length or offsets are out of range
};

struct ForwardShared {
  Tile<kRows, kConfig.depth() - kHeld> q;
  Tile<kConfig.key_rows(), kConfig.k_columns()> k[kVInK ? 2 : 1];
  [[no_unique_address]] Buffers<Tile<kKeys, kConfig.v_columns()>, kVInK ? 0 : 1> v;
  [[no_unique_address]] Buffers<BlockNotes, kQuantized ? 1 : 0> notes;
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

// The token is negative if the row does not exist.
ONCHIP_INLINE Row row_of(const ForwardWork& work, const ForwardTile& tile, int row) {
  const Row step = work.row_from_first(row);
  return {step.token < work.tile_tokens() ? tile.first_token + step.token : -1, tile.first_head + step.head};
}

ONCHIP_INLINE SourceRow query_of(const ForwardParams& params, const ForwardTile& tile, int index, int column) {
  const Row row = row_of(params.work, tile, index);
  const View& q = kQuantized ? params.quantized.q : params.q;
  return {q.as<const u16>() + q.offset(tile.sequence.q_origin, row.token, row.head) + column, row.token >= 0};
}

// Under `indices`, a block's id is its place in the list. Past the last block, this repeats it.
ONCHIP_INLINE ListedBlock block_of(const ForwardParams& params, const ForwardTile& tile, int number) {
  number = min(number, tile.blocks - 1);
  if (kScore.mask) return params.masks.lists.at<kMaskFunction>(tile.listed, number, tile.first_key, kKeys);
  return ListedBlock::of(tile.first_key + number * kKeys, false);
}

}  // namespace onchip::sm80
