// The forward kernel's shared memory.
#pragma once

#include "common/bias_tile.cuh"
#include "common/forward_rows.cuh"
#include "common/store.cuh"
#include "sm90/common/scheduler.cuh"
#include "sm90/common/shared_tile.cuh"
#include "sm90/forward/config.h"
#include "sm90/forward/params.h"
#include "sm90/forward/values.cuh"

namespace onchip {

inline constexpr ForwardConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
inline constexpr int kHalves = kConfig.halves;
inline constexpr EightBits kBits = kConfig.eight_bits;
inline constexpr bool kEightBits = kBits.present();
inline constexpr bool kRoundsQueries = kBits.source == EightBits::kRoundsQueries;
inline constexpr int kGroups = kConfig.tiling.warpgroups;
inline constexpr int kRows = kConfig.tiling.rows();
inline constexpr int kKeys = kConfig.tiling.keys;
inline constexpr int kDepth = kConfig.tile_columns();
inline constexpr int kColumns = kConfig.v_columns();
inline constexpr int kQueryStages = kConfig.tiling.q_stages;
inline constexpr int kStages = kConfig.tiling.kv_stages;
inline constexpr int kBiasStages = kConfig.tiling.bias_stages;
inline constexpr ScoreKind kScore = kConfig.score;
inline constexpr bool kFolded = kScore.folded();
inline constexpr bool kMasked = kConfig.score.mask;
inline constexpr bool kMaskFunction = kScore.function.masks;
inline constexpr bool kBiased = kConfig.score.bias != 0;
inline constexpr bool kScreened = (kMasked || kBiased) && !kEightBits;

using Scores = float[kKeys / 2];
// The scores, and in 8 bits the products with the centres.
using Products = Either<kBits.type == kInt8, int, float>::Type[kConfig.score_columns() / 2];
// INT8 products start from the bits of this float, whose last one is worth 1. So they need no conversion: read as a
// float, each is this plus the product.
inline constexpr float kProductOrigin = kBits.type == kInt8 ? 0x1.8p23F : 0;
using Output = float[kColumns / 2];
using Sums = float[kConfig.sum_columns() / 2];  // the output, and in 8 bits the sum of P

// Of Q, K, V and the output, which halves have of one width.
ONCHIP_INLINE int first_channel() { return own_half<kHalves>() * kDepth; }
static_assert(kHalves == 1 || (kDepth == kConfig.v_dim && kDepth % kSlabColumns == 0 && !kConfig.source.gathered()));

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

// The scales of a block of 8-bit keys and values, which K's loader hands over with it.
struct alignas(16) BlockNote {
  enum Flag : int {
    kUnevenKeys = 1,
    kUnevenValues = 2,
    kPromotes = 4,     // the accumulators
    kSumsExactly = 8,  // P before its rounding
    kAny = 15,
  };

  float key_scale, centre_scale;  // for folded scores, both include the gain
  float exponent;                 // of V
  int flags;
};

// What a consumer warp has no registers for in 8 bits. Each lane has an entry for its two rows.
struct WarpNotes {
  float2 pending_factors[32];  // see PromotedSums
  float2 exact_sums[32];       // of P before its rounding
  float2 shifts[32];
};

using ForwardQueue = TileQueue<ForwardTile, kHalves>;
using WarpRows = ForwardRows<ForwardParams, kScore, kConfig.chunked, kKeys>;
using BlockBias = BiasTile<SharedTile, kConfig.score.bias, kRows, kKeys>;

struct ForwardShared {
  SharedTile<kRows, kDepth> q[kQueryStages];
  SharedTile<kConfig.key_rows(), kDepth> k[kStages];
  Either<kEightBits, TransposedTile<kColumns>, SharedTile<kKeys, kColumns>>::Type v[kStages];
  [[no_unique_address]] Buffers<BlockBias, kBiased ? kBiasStages : 0> bias;
  Staging staging[4 * kGroups][kConfig.staging_buffers()];
  [[no_unique_address]] Buffers<WarpNotes, kEightBits ? 4 * kGroups : 0> warp_notes;
  RowOffsets row_offsets[round_up(kRows, 1024 / kRowOffsetBytes)];
  ForwardQueue tiles;
  Destination destinations[ForwardQueue::kSlots];  // handed over with Q
  [[no_unique_address]] Buffers<BlockNote, kEightBits ? kStages : 0> notes;
  [[no_unique_address]] Buffers<float4, kBits.type == kInt8> product_origins;
  [[no_unique_address]] Buffers<ptx::Barrier, kScreened ? 2 : 0> landed;  // for the loaders of K and V alone
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kStages> k_pipeline;
  Pipeline<kStages> v_pipeline;
  Pipeline<kBiasStages> bias_pipeline;
  [[no_unique_address]] Buffers<ScoreSwap<swapped_bytes(kKeys), sizeof staging[0]>, kHalves - 1> swap;
};

// Reads a tile's list in order. Most lists are written whole, and then nothing has to wait for the load.
class ListReader {
 public:
  ONCHIP_INLINE void begin(const ForwardTile& tile, bool lacks_bits) {
    next_ = tile.listed;
    lacks_bits_ = kMaskFunction && lacks_bits;
  }

  ONCHIP_INLINE bool lacks_bits() const { return lacks_bits_; }

  ONCHIP_INLINE ListedBlock read(const ForwardParams& params, const ForwardTile& tile) {
    const ListedBlock* const own = next_++;
    if (!lacks_bits_) return *own;
    return params.masks.lists.at<true>(tile.listed, own - tile.listed, tile.first_key, kKeys);
  }

 private:
  const ListedBlock* next_;
  bool lacks_bits_;
};

// The number of the block that begins with `key` among all the blocks of quantised operands.
ONCHIP_INLINE u32 quantized_block(const ForwardTile& tile, const ForwardParams& params, int key) {
  return params.quantized.block_of(tile.sequence, params.work.grid.sequences.packed(), tile.kv_head, key);
}

using TilePlace = ForwardQueue::Place;

struct Alone {
  ONCHIP_INLINE bool operator()() const { return true; }
};

// A loader's loop: begin(tile) for each tile, then load(stage) for each of its blocks. With kRequests, it asks for the
// next tile on reaching the last block of this one: early enough to hide the scheduler, and late enough that the tile
// goes to the CTA that will be free first. Several threads may run it together if `speaks()` is true in only one.
template <bool kRequests, typename Begin, typename Load, typename Speaks = Alone>
ONCHIP_INLINE void for_each_block(ForwardShared& shared, Begin begin, Load load, Speaks speaks = {}) {
  Cursor<kStages> at;
  for (TilePlace place;; place.advance()) {
    const ForwardTile& tile = shared.tiles.wait(place);
    if (tile.blocks == 0) return;
    begin(tile);
#pragma unroll 1
    for (int left = tile.blocks; left > 0; --left, at.advance()) {
      // Under a mask the scheduler has lists to read, and needs longer.
      if (kRequests && left == (kMasked ? min(tile.blocks, 2) : 1) && speaks()) shared.tiles.request_next();
      load(at);
    }
  }
}

static_assert(Range{0, kEightBits ? 2 * kControlBytes : 1}.contains(kConfig.shared_bytes() - sizeof(ForwardShared)));
static_assert(kHalves == 1 || (kGroups == 2 && kStages == 2), "K's stage is the parity of the swap");
static_assert(!kEightBits || kKeys == kQuantizedBlockKeys);
// Alive at once: the tile being stored, the one running, one for each stage of K, the one loading and the one posted.
static_assert(kStages + 4 <= ForwardQueue::kSlots);

}  // namespace onchip
