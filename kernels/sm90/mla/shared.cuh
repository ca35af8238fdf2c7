// The MLA kernel's shared memory. The value warpgroups fill each stage of the ring, the score warpgroup adds P, and the
// value warpgroups use it up. A part's Q passes through the ring too, ahead of its keys.
#pragma once

#include "common/buffers.cuh"
#include "common/cursor.cuh"
#include "common/element.cuh"
#include "ptx/cluster.cuh"
#include "sm90/common/shared_tile.cuh"
#include "sm90/mla/params.h"

namespace onchip {

inline constexpr MlaConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
inline constexpr int kValueDim = kConfig.v_dim;
inline constexpr int kStages = kConfig.stages();
inline constexpr int kCluster = kConfig.cluster;
inline constexpr bool kVInK = kConfig.v_in_k;
inline constexpr int kKeySlabs = kConfig.k_dim() / kSlabColumns;
inline constexpr bool kHasRope = kVInK && kKeySlabs > 0;
inline constexpr bool kIndexed = kConfig.source.layout == kIndexedKeys;
inline constexpr bool kGathered = kConfig.source.gathered();
inline constexpr int kValueElementBytes = kConfig.source.eight_bit_cache() ? 1 : 2;
inline constexpr int kWarpRows = 16;
inline constexpr int kHalfColumns = kValueDim / 2;  // of a value warpgroup
inline constexpr int kHalfSlabs = kHalfColumns / kSlabColumns;

static_assert(kMlaRows == kMlaKeys && kMlaKeys == kSlabColumns, "Q must fit a stage, and P a slab");
static_assert(kVInK || !kGathered);

enum NamedBarrier {
  kQueryBarrier = 1,
  kFactorBarrier,      // the value warps arrive when they have read a block's factors, and the score warps wait
  kNormaliserBarrier,  // the score warps arrive when they have written a part's normalisers, and the value warps wait
};

using Slab = SharedTile<kMlaKeys, kSlabColumns>;

ONCHIP_INLINE Operand<Slab::kSlabBytes> operand_at(const void* tile) { return {ptx::operand_address<kCluster>(tile)}; }

struct Stage {
  SharedTile<kMlaKeys, kValueDim> v;
  // The channels of K that are not V's: MLA's rotary ones, or all. P takes the first slab once the scores are done.
  SharedTile<kMlaKeys, kConfig.k_columns()> k;
};

struct LoadedPart : MlaPart {
  Range own_rows;  // of this CTA; may be empty
  Range seen;      // the keys that all rows see
  bool spoilt;     // by a bad length, offset, page or index

  // Hidden blocks fill a short part up to a whole ring, so that the loader is never more than one part ahead.
  ONCHIP_INLINE int steps() const { return max(blocks(), kStages - 1); }

  ONCHIP_INLINE int own_partial_row(int in_cta) const { return partial_row + own_rows.begin - rows.begin + in_cta; }

  // Rows past the last repeat it, and are not stored.
  ONCHIP_INLINE RowIndex row(const MlaWork& work, int in_cta) const {
    const int number = min(own_rows.begin + in_cta, rows.end - 1);
    return {sequence.q_origin, work.group_heads.floor(number),
            kv_head * work.group_heads.value() + work.group_heads.remainder(number)};
  }
};

// What registers cannot hold of a latent Q.
struct ParkedQueries {
  Slab rope;
  uint4 rest[2][kMlaRows];  // the latent's last 16 columns, without a swizzle
};

struct MlaShared {
  Stage stages[kStages];
  [[no_unique_address]] Buffers<ParkedQueries, kVInK ? 1 : 0> parked;

  ptx::Barrier full[kStages];    // the value warps and their copies arrive
  ptx::Barrier scored[kStages];  // the score warps arrive, once P is there
  ptx::Barrier empty[kStages];   // the value warps of the whole cluster arrive

  // Factors on the rows of the output: before the latest P V, and after a part's last.
  float corrections[kMlaRows];
  float normalisers[kMlaRows];
  alignas(8) u8 listed[kStages][8];  // with indices, a bit for each key that counts
  LoadedPart parts[4];               // the previous, the current and the next
  int part_count;
  MlaRange range;

  ONCHIP_INLINE bool has_part(int number) const { return number < ptx::uniform(part_count); }
  ONCHIP_INLINE LoadedPart& part(int number) { return parts[number & 3]; }
};

static_assert(sizeof(MlaShared) <= kConfig.shared_bytes());

}  // namespace onchip
