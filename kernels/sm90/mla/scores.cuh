// The MLA kernel's score warpgroup. It holds Q in registers, and turns each block of keys into P in shared memory.
#pragma once

#include "common/mask_bits.cuh"
#include "common/online_softmax.cuh"
#include "common/score_mod.cuh"
#include "portable/decode/partial_row.cuh"
#include "sm90/mla/range.cuh"

namespace onchip {

class ScoreGroup {
 public:
  ONCHIP_INLINE ScoreGroup(MlaShared& shared, const MlaParams& params)
      : shared_(shared), params_(params), first_row_(ptx::uniform(threadIdx.x / 32 % 4) * kWarpRows) {}

  ONCHIP_INLINE void run() {
#pragma unroll 1
    for (int number = 0; shared_.has_part(number); ++number) {
      const LoadedPart& part = shared_.part(number);
      if (first_row_ == 0 && shared_.has_part(number + 1)) describe_part(shared_, params_.work, number + 1);
      __syncwarp();
      read_queries();
      softmax_.reset();
      int key = ptx::uniform(part.first_key());
      const int end = key + ptx::uniform(part.steps()) * kMlaKeys;
      const int plain_end = kConfig.score.tree ? min(part.seen.end, part.sequence.lengths.position(0)) : part.seen.end;
      const Range unmasked{ptx::uniform(part.seen.begin), ptx::uniform(min(plain_end, part.keys.end)) - kMlaKeys + 1};
#pragma unroll 1
      for (; key < end; key += kMlaKeys) step(part, key, kIndexed || !unmasked.contains(key));
      ptx::keep_alive<4 * kHeldSteps>(queries_);
      hand_over_p<true>();
      finish(part);
      __syncwarp();
      ptx::named_arrive<MlaConfig::kThreads>(kNormaliserBarrier);
    }
  }

 private:
  static constexpr int kSteps = kConfig.head_dim / 16, kLatentSteps = kValueDim / 16;
  static constexpr int kHeldSteps = kVInK ? kLatentSteps - 1 : kSteps;

  static constexpr bool kPingPong = !kConfig.source.eight_bit_cache();  // there, widening bounds the time
  // The proxy fence is slow, so one a step serves both P and gathered keys. Without those it waits until Q K^T is
  // issued.
  static constexpr bool kFencesKeys = kGathered && !kConfig.source.eight_bit_cache();

  ONCHIP_INLINE Stage& wait_for_stage() const {
    shared_.full[at_.stage()].wait(at_.parity());
    return shared_.stages[at_.stage()];
  }

  static ONCHIP_INLINE const auto& first_keys(const Stage& stage) {
    if constexpr (kVInK) {
      return stage.v;
    } else {
      return stage.k;
    }
  }

  ONCHIP_INLINE void park_queries(const Stage& stage) const {
    const int lane = ptx::lane_here(), row = first_row_ + lane % 16;
    if constexpr (kHasRope) {
#pragma unroll
      for (int at = 0; at < kWarpRows * kSlabRowBytes; at += 16 * 32) {
        const u32 own = first_row_ * kSlabRowBytes + 16 * lane + at;
        const uint4 x = ptx::load_shared_16_bytes(stage.k.slab(0) + own);
        ptx::store_shared_16_bytes(shared_.parked[0].rope.slab(0) + own, {x.x, x.y, x.z, x.w});
      }
    }
    shared_.parked[0].rest[lane / 16][row] =
        ptx::load_shared_16_bytes(swizzled(stage.v.slab(stage.v.kSlabs - 1), row, 6 + lane / 16));
  }

  ONCHIP_INLINE void read_queries() {
    const Stage& stage = wait_for_stage();
    if constexpr (kVInK) park_queries(stage);
    first_keys(stage).read_fragment<16 * kHeldSteps>(queries_, first_row_);
    ptx::publish_shared_writes();
    ptx::named_sync<kWarpgroupThreads>(kQueryBarrier);
    shared_.scored[at_.stage()].arrive_as_warp();
    at_.advance();
    p_stage_ = -1;
  }

  template <bool kFences>
  ONCHIP_INLINE void hand_over_p() {
    if constexpr (kFences) ptx::publish_shared_writes();
    __syncwarp();
    shared_.scored[max(p_stage_, 0)].arrive_as_warp_if(p_stage_ >= 0);
    p_stage_ = -1;
  }

  ONCHIP_INLINE void issue_scores(const Stage& stage) {
    const auto keys = operand_at(&first_keys(stage));
    ptx::forget<kMlaKeys / 2>(scores_);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i < kHeldSteps) {
        ptx::Wgmma<kMlaKeys>::run<kDtype, 0>(scores_, queries_ + 4 * i, keys.columns(i), i > 0);
      } else if constexpr (kVInK) {
        ParkedQueries& parked = shared_.parked[0];
        const u64 queries = i < kLatentSteps
                                ? ptx::wgmma_plain_descriptor(operand_at(parked.rest).address16, 16 * kMlaRows)
                                : operand_at(&parked.rope).columns(i - kLatentSteps);
        ptx::Wgmma<kMlaKeys>::run<kDtype, 0, 0>(scores_, queries, keys.columns(i), true);
      }
    }
    ptx::wgmma_commit();
  }

  // Ping-pong: the last block's P is handed over only when this block's Q K^T is issued. Its P V then runs under this
  // block's softmax. Sooner, the two products would share the tensor cores, which would then idle.
  ONCHIP_INLINE void step(const LoadedPart& part, int key, bool masked) {
    if constexpr (!kPingPong) hand_over_p<true>();
    Stage& stage = wait_for_stage();
    if constexpr (kFencesKeys) ptx::publish_shared_writes();
    issue_scores(stage);
    if constexpr (kPingPong) hand_over_p<!kFencesKeys>();
    const uint2 listed = kIndexed ? *reinterpret_cast<const uint2*>(shared_.listed[at_.stage()]) : uint2{};
    ptx::wgmma_wait<0>();
    ptx::pin(scores_);

    if constexpr (!kConfig.score.folded()) modify(part, key);
    if (masked) mask(part, key, listed);
    float correction[2] = {1, 1};
    softmax_.update(scores_, params_.score.gain, correction);

    // After this, the other score warps have also read the keys that P overwrites.
    ptx::named_sync<MlaConfig::kThreads>(kFactorBarrier);
    const int lane = ptx::lane_here();
    shared_.corrections[first_row_ + lane / 4 + lane % 2 * 8] = lane % 2 == 0 ? correction[0] : correction[1];
    if (!kGathered && masked) clear_unwanted(stage, {part.keys.begin - key, part.keys.end - key});
    u32 p[kMlaKeys / 4];
    fragment::pack<kDtype>(p, scores_);
#pragma unroll
    for (int i = 0; i < kMlaKeys / 16; ++i) {
      ptx::store_matrices(swizzled(stage.k.slab(0), first_row_ + lane % 16, 2 * i + lane / 16), p + 4 * i);
    }
    p_stage_ = at_.stage();
    at_.advance();
  }

  ONCHIP_INLINE RowIndex own_row(const LoadedPart& part, int half) const {
    return part.row(params_.work, first_row_ + ptx::lane_here() / 4 + 8 * half);
  }

  ONCHIP_INLINE void modify(const LoadedPart& part, int key) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowIndex row = own_row(part, r);
      const ScoreMod<kConfig.score> mod(ScoreInputs::of(params_),
                                        {part.sequence, row.head, row.token, key + fragment::first_column()});
#pragma unroll
      for (int n = 0; n < kMlaKeys / 4; ++n) {
        const int i = fragment::index(r, n);
        scores_[i] = mod(scores_[i], 0, 0, fragment::column(i)).value;
      }
    }
  }

  ONCHIP_INLINE void mask(const LoadedPart& part, int key, uint2 listed) {
    if constexpr (kIndexed) {
      if ((listed.x & listed.y) != ~0U) {
        const int first = ptx::lane_here() % 4 * 2;
        const u32 bits[] = {listed.x >> first, listed.y >> first};
#pragma unroll
        for (int i = 0; i < kMlaKeys / 2; ++i) {
          if (!fragment::has_bit(bits, fragment::column(i))) scores_[i] = kMinusInfinity;
        }
      }
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int token = own_row(part, r).token;
        if constexpr (kConfig.score.tree) hide_by_tree(scores_, r, params_.tree, part.sequence, token, key);
        const Range seen = params_.work.visibility.keys_of(token, part.sequence.lengths);
        fragment::keep_columns(scores_, r, {seen.begin - key, min(seen.end, part.keys.end) - key}, kMinusInfinity);
      }
    }
    __syncwarp();
  }

  // TMA brings whole runs of keys, and unused slots may hold NaN, which P = 0 would not cancel.
  ONCHIP_INLINE void clear_unwanted(Stage& stage, Range wanted) const {
    if (wanted.begin <= first_row_ && first_row_ + kWarpRows <= wanted.end) return;
    stage.v.clear_rows<32>([&](int row) { return (row & -kWarpRows) == first_row_ && !wanted.contains(row); });
    __syncwarp();
  }

  // Two lanes of each quad finish one row each.
  ONCHIP_INLINE void finish(const LoadedPart& part) const {
    const int lane = ptx::lane_here(), in_cta = first_row_ + lane / 4 + lane % 2 * 8;
    const float gain = params_.score.gain, totals[] = {softmax_.total(0), softmax_.total(1)};
    const float total = part.spoilt ? kNaN : lane % 2 == 0 ? totals[0] : totals[1];
    const float offset = lane % 2 == 0 ? softmax_.offset(0, gain) : softmax_.offset(1, gain);
    if (lane % 4 >= 2) return;
    float factor = 1;
    if (in_cta < part.own_rows.size() && part.partial_row >= 0) {
      params_.partials.softmaxes[part.own_partial_row(in_cta)] = {offset, total};
    } else if (in_cta < part.own_rows.size()) {
      factor = finish_softmax(params_.results, {offset, total}, part.row(params_.work, in_cta), true);
    }
    shared_.normalisers[in_cta] = factor;
  }

  MlaShared& shared_;
  const MlaParams& params_;
  const int first_row_;
  Cursor<kStages> at_;
  int p_stage_;  // whose P is written but not handed over, or -1

  u32 queries_[4 * kHeldSteps];
  float scores_[kMlaKeys / 2] = {};
  OnlineSoftmax softmax_;
};

}  // namespace onchip
