// A tile's steps: its blocks, and within each its heads. All warps of an SM are in the same part of a step, so nothing
// would hide their arithmetic on addresses. A few lanes therefore work out several steps at once, ahead of time.
#pragma once

#include "sm80/backward/shared.cuh"

namespace onchip::sm80 {

class Steps {
 public:
  // The whole CTA calls this.
  ONCHIP_INLINE Steps(BackwardShared& shared, const BackwardParams& params, const KeyTile& tile)
      : shared_(shared), params_(params), tile_(tile) {
    if (const u32 thread = ptx::thread_here(); thread < kPlanned && count() > 0) plan(thread);
    __syncthreads();
  }

  ONCHIP_INLINE int count() const { return tile_.blocks * (kIndexed ? 1 : params_.work.tile_heads); }

  // From one before the current step to one after. Past the last they have no rows, so their loads need no branch.
  ONCHIP_INLINE const Step& operator[](u32 number) const { return shared_.steps[number % kPlanned]; }

  // Goes at the start of each step.
  ONCHIP_INLINE void plan_ahead(u32 number) const {
    constexpr u32 kHalf = kPlanned / 2;
    const u32 thread = ptx::thread_here();
    if (number % kHalf == 1 && number > kHalf && thread < kHalf) plan(number - 1 + kHalf + thread);
  }

 private:
  static constexpr int kPlanned = BackwardConfig::kPlannedSteps;

  ONCHIP_INLINE void plan(int number) const {
    const Sequence& sequence = tile_.sequence;
    const int heads = params_.work.tile_heads;
    Row first{kIndexed ? tile_.token : -kRows, tile_.first_head + (kIndexed ? heads : 0)};
    ListedBlock listed;
    if (kIndexed && number < count()) first.head = tile_.first_head + number * kRows;
    if (!kIndexed && number < count()) {
      const int visit = quotient(number, heads);
      listed = kScore.mask ? params_.masks.lists.at<kMaskFunction>(tile_.listed, visit, tile_.first_block, tile_.stride)
                           : ListedBlock::of(tile_.first_block + visit * tile_.stride, false);
      first = {sequence.lengths.queries - (listed.id() + 1) * kRows, tile_.first_head + number - visit * heads};
    }
    const auto offset = [&](const View& view) { return view.offset(sequence.q_origin, first.token, first.head); };
    const i64 token = QuerySums::tokens_before(params_.work.grid.sequences, sequence) + first.token;
    shared_.steps[number % kPlanned] = {params_.q.as<const u16>() + offset(params_.q),
                                        params_.d_out.as<const u16>() + offset(params_.d_out),
                                        offset(params_.delta),
                                        params_.d_q.row(token, first.head),
                                        first,
                                        listed};
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  const KeyTile& tile_;
};

}  // namespace onchip::sm80
