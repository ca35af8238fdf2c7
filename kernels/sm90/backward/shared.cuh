// The backward kernel's shared memory.
#pragma once

#include "common/dropout.h"
#include "common/score_mod.cuh"
#include "sm90/backward/config.h"
#include "sm90/backward/params.h"
#include "sm90/common/bias_tile.cuh"
#include "sm90/common/scheduler.cuh"
#include "sm90/common/store.cuh"

namespace onchip {

inline constexpr BackwardConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
inline constexpr int kRows = kConfig.tiling.rows;
inline constexpr int kKeys = kBackwardKeys;
inline constexpr int kDepth = kConfig.depth();
inline constexpr int kColumns = kConfig.v_columns();
inline constexpr int kSlabs = kConfig.slabs();
inline constexpr bool kForValues = kConfig.for_values;
inline constexpr bool kForKeys = kConfig.for_keys;
inline constexpr bool kMasked = kConfig.score.mask;
inline constexpr bool kBiased = kConfig.score.bias != 0;
inline constexpr ScoreKind kScore = kConfig.score;
// Loads from shared memory starve while S and dP saturate it, so the LSE is read a step ahead. Tall blocks have no
// registers to spare for it, so they put it into S's accumulator before the product.
inline constexpr bool kShiftsFirst = kRows > 80;
static_assert(kScore.keeps_hidden() || !kShiftsFirst);
inline constexpr int kQueryStages = kConfig.tiling.q_stages;
inline constexpr int kGradientStages = kConfig.tiling.d_out_stages;
// Q and dO are loaded in the order in which their buffers come free. Both copies report to the first one's barrier and
// the loader to the second's, so it can still clean the rows once they have landed.
inline constexpr bool kGradientFirst = kGradientStages >= kQueryStages;
inline constexpr int kBiasStages = kConfig.tiling.bias_stages;
inline constexpr int kSumBuffers = kConfig.tiling.d_q_buffers;
inline constexpr int kConsumerWarps = 8;
inline constexpr bool kLoneSums = kConfig.tiling.lone_d_q;
inline constexpr int kSummingWarps = kLoneSums ? 4 : 8;
inline constexpr int kSenders = QuerySums::kSenders;
inline constexpr int kPairBytes = kSlabs * QuerySums::kSlabBytes;
inline constexpr int kSumBytes = kRows / 2 * kPairBytes;

// What the consumers need to know of a block's rows. It travels with Q.
struct alignas(16) RowFacts {
  // The least denormal. If any row has a max, this replaces every shift, and sends the consumers to `softmaxes`.
  static constexpr float kLookUp = __builtin_bit_cast(float, 1);

  // RowSoftmax::shift, divided by the gain under kShiftsFirst. -inf for a row that does not exist.
  float shift[kRows];
  float delta[kRows];
  [[no_unique_address]] Buffers<DropoutRow, kConfig.score.dropout ? kRows : 0> dropout;
  const RowSoftmax* softmaxes;  // under kLookUp; rows that do not exist have any
  HeadTerms terms;
  ListedBlock listed;
};

// Hands one block's dQ from the consumers to a sender, or lets them write it themselves.
struct Outbox {
  ptx::Barrier ready;    // a sender arrives, once the buffer is free or the turn has come; consumers wait
  ptx::Barrier written;  // the summing warps arrive; the sender waits

  // Where consumers without a buffer write.
  struct alignas(16) Target {
    char* pairs;     // the block's first pair
    int first_pair;  // the first that exists
    int add;         // whether another tile was there first
  } target;
};

struct alignas(1024) SumBuffer {
  char bytes[kSumBytes];
};

using BlockBias = BiasTile<kConfig.score.bias, kRows, kKeys>;

struct BackwardShared {
  SharedTile<kKeys, kDepth> k;
  [[no_unique_address]] Buffers<SharedTile<kKeys, kColumns>, kForKeys ? 1 : 0> v;
  SharedTile<kRows, kDepth> q[kQueryStages];
  SharedTile<kRows, kColumns> d_out[kGradientStages];
  // Two, so that a warpgroup can write the next while the other still reads this one.
  [[no_unique_address]] Buffers<SharedTile<kRows, kKeys>, kForKeys ? 2 : 0> d_scores;
  [[no_unique_address]] Buffers<SumBuffer, kForKeys ? kSumBuffers : 0> d_q;
  [[no_unique_address]] Buffers<BlockBias, kBiased ? kBiasStages : 0> bias;
  [[no_unique_address]] Buffers<Staging, kConfig.tiling.own_staging ? kConsumerWarps : 0> staging;
  RowFacts facts[kQueryStages];
  TileQueue<BackwardTile> tiles;
  Pipeline<1> k_pipeline;  // the senders release it too, which keeps them within reach of the tile queue
  Pipeline<1> v_pipeline;
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kGradientStages> d_out_pipeline;
  ptx::Barrier d_scores_written[2];  // the consumer warps arrive; the summing ones wait
  ptx::Barrier d_scores_read[2];     // under kLoneSums, the summing warps arrive and the others wait
  ptx::Barrier landed;               // for the loader alone
  Outbox outboxes[kSenders];
  Pipeline<kBiasStages> bias_pipeline;
};

using TilePlace = TileQueue<BackwardTile>::Place;

static_assert(sizeof(BackwardShared) <= kConfig.shared_bytes());
static_assert(kConfig.tiling.own_staging || kForKeys);
static_assert(!kLoneSums || (kSlabs == 1 && kForKeys && kForValues));
// Consumers wait for the next rows before they release these.
static_assert(kQueryStages >= 2 && (kGradientStages >= 2 || !kForValues));

ONCHIP_INLINE int sum_buffer(Cursor<kSenders> step) { return kSumBuffers == 2 ? step.stage() : 0; }

// Calls visit(block, head, listed) in the order that all roles keep. Heads are the inner loop, so that a tile of later
// keys, which visits fewer blocks, follows the one before it step by step and never waits for long.
template <typename Visit>
ONCHIP_INLINE void for_each_step(const BackwardTile& tile, const BackwardWork& work, Visit visit) {
  const int end = tile.first_block + tile.blocks * work.splits.value();
  int block = tile.first_block + tile.skipped * work.splits.value();
  int head = 0;
#pragma unroll 1
  for (int left = tile.blocks; left > 0;) {
    const ListedBlock listed = kMasked ? tile.listed[tile.blocks - left] : ListedBlock{};
    visit(kMasked ? listed.id() : block, tile.kv_head * work.group_heads + head, listed);
    if (++head == work.group_heads) {
      head = 0;
      block += work.splits.value();
      if (--left > 0 && block == end) block = tile.first_block;
    }
  }
}

}  // namespace onchip
