// The forward kernel's shared memory. Like the other forward_*.cuh files, it expects a ForwardConfig named kConfig.
#pragma once

#include "common/scheduler.cuh"
#include "common/store.cuh"
#include "sm90/forward_params.h"

namespace onchip {

inline constexpr int kDtype = kConfig.dtype;
inline constexpr int kGroups = kConfig.tiling.warpgroups;
inline constexpr int kRows = kConfig.tiling.rows();
inline constexpr int kKeys = kConfig.tiling.keys;
inline constexpr int kDepth = kConfig.depth;
inline constexpr int kColumns = kConfig.v_columns();
inline constexpr int kQueryStages = kConfig.tiling.q_stages;
inline constexpr int kStages = kConfig.tiling.kv_stages;

// Bytes from a tile's first row to one of its rows. The same for every tile.
struct RowOffsets {
  i64 out, lse;
};

// Where a tile's first row goes, and which rows exist. Worked out by a loader, since consumers have no time to spare.
struct Destination {
  char* out;
  char* lse;
  Range rows;
};

ONCHIP_INLINE int out_bytes(const ForwardParams& params) { return params.out.dtype == kFloat32 ? 4 : 2; }

struct ForwardShared {
  SharedTile<kRows, kDepth> q[kQueryStages];
  SharedTile<kKeys, kDepth> k[kStages];
  SharedTile<kKeys, kColumns> v[kStages];
  Staging staging[4 * kGroups];
  RowOffsets row_offsets[round_up(kRows, 1024 / kRowOffsetBytes)];
  TileQueue<ForwardTile> tiles;
  Destination destinations[TileQueue<ForwardTile>::kSlots];  // handed over with Q
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kStages> k_pipeline;
  Pipeline<kStages> v_pipeline;
};

using TilePlace = TileQueue<ForwardTile>::Place;

static_assert(sizeof(ForwardShared) == kConfig.shared_bytes() && sizeof(ForwardShared) <= kMaxSharedBytes);
// Alive at once: the tile being stored, the one running, one for each stage of K, the one loading and the one posted.
static_assert(kStages + 4 <= TileQueue<ForwardTile>::kSlots);

}  // namespace onchip
