// The backward kernel's shared memory.
#pragma once

#include "common/bias_tile.cuh"
#include "common/dropout.h"
#include "common/score_mod.cuh"
#include "common/store.cuh"
#include "sm90/backward/config.h"
#include "sm90/backward/params.h"
#include "sm90/backward/row_terms.cuh"
#include "sm90/common/scheduler.cuh"
#include "sm90/common/shared_tile.cuh"

namespace onchip {

inline constexpr BackwardConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
inline constexpr int kHalves = kConfig.halves;
inline constexpr int kRows = kConfig.tiling.rows;
inline constexpr int kKeys = kBackwardKeys;
inline constexpr int kDepth = kConfig.depth();
inline constexpr int kColumns = kConfig.v_columns();
inline constexpr int kSlabs = kConfig.slabs();
inline constexpr bool kForValues = kConfig.for_values;
inline constexpr bool kForKeys = kConfig.for_keys;
inline constexpr bool kReleasesKeysEarly = !kForKeys && kConfig.tiling.held_keys == kDepth;
inline constexpr bool kMasked = kConfig.score.mask;
inline constexpr bool kMaskFunction = kConfig.score.function.masks;
inline constexpr bool kBiased = kConfig.score.bias != 0;
inline constexpr ScoreKind kScore = kConfig.score;
inline constexpr bool kRowTerms = kConfig.tiling.row_terms;
static_assert(!kRowTerms || (kScore.folded() && !kScore.dropout));
inline constexpr int kQueryStages = kConfig.tiling.q_stages;
inline constexpr int kGradientStages = kConfig.tiling.d_out_stages;
// Q and dO are loaded in the order in which their buffers come free. Both copies report to the first one's barrier and
// the loader to the second's, so it can still clean the rows once they have landed.
inline constexpr bool kGradientFirst = kGradientStages >= kQueryStages;
inline constexpr int kBiasStages = kConfig.tiling.bias_stages;
inline constexpr int kConsumerWarps = 8;
inline constexpr bool kLockstep = kConfig.tiling.lockstep;
inline constexpr bool kQueryWarpgroup = kConfig.has_query_warpgroup();
inline constexpr int kSumBuffers = kConfig.tiling.d_q_buffers;
inline constexpr int kSumSlabBytes = kRows / 2 * QuerySums::kPairBytes;
inline constexpr int kSenders = QuerySums::kSenders;
inline constexpr bool kCentres = kConfig.centres_keys();
inline constexpr bool kCentredCopy = kConfig.tiling.centred_copy;
inline constexpr bool kSumsRows = kConfig.sums_rows();

// Of every operand and gradient, which halves have of one width.
ONCHIP_INLINE int first_channel() { return own_half<kHalves>() * kDepth; }
static_assert(kHalves == 1 || (kDepth == kConfig.v_dim && kDepth % kSlabColumns == 0));

// In the sums of dQ and among the centres, each half counts as a head.
ONCHIP_INLINE int own_part_of(int head) { return head * kHalves + own_half<kHalves>(); }

// What the consumers need to know of a block's rows. It travels with Q.
struct alignas(16) RowFacts {
  struct Plain {
    float shift[kRows];  // RowSoftmax::shift, or -inf for a row that does not exist
    float delta[kRows];
  };

  [[no_unique_address]] Buffers<RowTerms, kRowTerms ? kRows : 0> row_terms;  // the shift is divided by the gain
  [[no_unique_address]] Buffers<Plain, kRowTerms ? 0 : 1> plain;
  [[no_unique_address]] Buffers<DropoutRow, kConfig.score.dropout ? kRows : 0> dropout;
  // If any row has a max, every shift is 0, and the consumers look the rows up here. Those that do not exist have any.
  const RowSoftmax* softmaxes;
  int looks_up;
  HeadTerms terms;
  ListedBlock listed;
};

// Hands a step's dQ to a sender, or lets the warps that compute it write it themselves. It goes in pieces, so that one
// is sent while the next is computed.
struct Outbox {
  static constexpr int kPieces = kLockstep || kSumBuffers == 0 ? 1 : kSlabs;

  ptx::Barrier ready[kPieces];    // a sender arrives, once the buffer is free or the turn has come; the writers wait
  ptx::Barrier written[kPieces];  // the writers arrive; the sender waits
  ptx::Barrier seen;              // without a buffer, the second sender arrives once `written`; the first waits

  // Where dQ goes without a buffer.
  struct alignas(16) Target {
    char* pairs;     // the block's first pair, in the first slab
    int first_pair;  // the first that exists
    int add;         // whether another tile was there first
    float* row_sums;
  } target;

  ONCHIP_INLINE void init() {
    for (auto& barrier : ready) barrier.init(1);
    for (auto& barrier : written) barrier.init(kLockstep ? 4 * kSlabs : 4);
    seen.init(1);
  }

  ONCHIP_INLINE void hand_over(int piece) {
    __syncwarp();
    written[piece].arrive_as_warp();
  }
};

struct alignas(1024) SumBuffer {
  char slabs[kSlabs][kSumSlabBytes];
};

struct alignas(128) SharedRowSums {
  u32 ones[32];
  float of_step[kSenders][kRows];
};

using BlockBias = BiasTile<SharedTile, kConfig.score.bias, kRows, kKeys>;

// Alive at once: the tile whose K has been released, the one whose K is loading, the one that the loader has begun, and
// the one posted.
using BackwardQueue = TileQueue<BackwardTile, kHalves, 4>;

struct BackwardShared {
  SharedTile<kKeys, kDepth> k;
  [[no_unique_address]] Buffers<SharedTile<kKeys, kDepth>, kCentredCopy ? 1 : 0> centred_k;
  [[no_unique_address]] Buffers<SharedTile<kKeys, kColumns>, kForKeys ? 1 : 0> v;
  SharedTile<kRows, kDepth> q[kQueryStages];
  SharedTile<kRows, kColumns> d_out[kGradientStages];
  [[no_unique_address]] Buffers<SharedTile<kRows, kKeys>, kForKeys ? 2 : 0> d_scores;
  [[no_unique_address]] Buffers<SumBuffer, kForKeys ? kSumBuffers : 0> d_q;
  [[no_unique_address]] Buffers<BlockBias, kBiased ? kBiasStages : 0> bias;
  [[no_unique_address]] Buffers<Staging, kConsumerWarps * kConfig.staging_buffers()> staging;
  [[no_unique_address]] Buffers<SharedRowSums, kSumsRows ? 1 : 0> row_sums;
  [[no_unique_address]] Buffers<TermPickers, kRowTerms ? 1 : 0> pickers;
  RowFacts facts[kQueryStages];
  BackwardQueue tiles;
  Pipeline<1> k_pipeline;  // the senders release it too, which keeps them within reach of the tile queue
  Pipeline<1> v_pipeline;
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kGradientStages> d_out_pipeline;
  Pipeline<2> d_scores_pipeline;  // in lockstep, the wait for the next dS stands for the release
  ptx::Barrier landed;            // for the loader alone
  Outbox outboxes[kSenders];
  Pipeline<kBiasStages> bias_pipeline;
  [[no_unique_address]] Buffers<ScoreSwap<kConfig.inbox_bytes(), kConfig.staging_buffers() * kStagingBytes>,
                                kHalves - 1>
      swap;
};

using TilePlace = BackwardQueue::Place;

static_assert(sizeof(BackwardShared) <= kConfig.shared_bytes());
static_assert(kConfig.tiling.own_staging || kForKeys);
static_assert(!kLockstep || (kSlabs <= 2 && kForKeys && kForValues && kSumBuffers > 0));
// Row terms would be added by both halves.
static_assert(kHalves == 1 || (!kRowTerms && kConfig.tiling.own_staging && kForKeys != kForValues));
static_assert(kHalves == 1 || kQueryStages == 2, "Q's stage is the parity of the swap");
// Consumers wait for the next rows before they release these.
static_assert(kQueryStages >= 2 && (kGradientStages >= 2 || !kForValues));

ONCHIP_INLINE u32 sum_slab(const BackwardShared& shared, Cursor<kSenders> step, int slab) {
  return ptx::shared_address(shared.d_q[kSumBuffers == 2 ? step.stage() : 0].slabs[slab]);
}

// Calls visit(block, head, listed) in the order that all roles keep. Heads are the inner loop, so that a tile of later
// keys, which visits fewer blocks, follows the one before it step by step and never waits for long.
template <typename Visit>
ONCHIP_INLINE void for_each_step(const BackwardTile& tile, const BackwardParams& params, Visit visit) {
  const BackwardWork& work = params.work;
  const int end = tile.first_block + tile.blocks * tile.stride;
  int block = tile.first_block + tile.skipped * tile.stride;
  int head = 0;
#pragma unroll 1
  for (int left = tile.blocks; left > 0;) {
    ListedBlock listed;
    if constexpr (kMasked)
      listed = params.masks.lists.at<kMaskFunction>(tile.listed, tile.blocks - left, tile.first_block, tile.stride);
    visit(kMasked ? listed.id() : block, tile.first_head + head, listed);
    if (++head == work.tile_heads) {
      head = 0;
      block += tile.stride;
      if (--left > 0 && block == end) block = tile.first_block;
    }
  }
}

}  // namespace onchip
