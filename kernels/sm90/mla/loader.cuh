// Fills the MLA kernel's ring, from the value warps. Each of the eight gathers 8 rows of a stage, or has TMA bring 16
// rows of half of the channels.
//
// A warp looks up its keys of several blocks at once, one to a lane. It reads the pages a batch ahead of that, and the
// indices two batches ahead.
#pragma once

#include "sm90/mla/gather.cuh"
#include "sm90/mla/keys.cuh"

namespace onchip {

class MlaLoader {
 public:
  ONCHIP_INLINE MlaLoader(MlaShared& shared, const MlaParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp) {}

  // Past the last part this still waits for the stage, so that no CTA exits before its cluster has arrived there.
  ONCHIP_INLINE void start_stage() {
    has_keys_ = place_ < end_;
    narrow_[0] = narrow_[1] = 0, scale_ = 0;  // or they hold registers through the epilogue
    if (has_keys_) {
      kGathered ? start_gather() : copy_keys();
      place_ += kMlaKeys;
    } else if (shared_.has_part(++number_)) {
      begin_part(shared_.part(number_));
    } else {
      acquire();
    }
    __syncwarp();
  }

  // The rest can wait until the next P V is issued.
  ONCHIP_INLINE void finish_stage() {
    if (kScaled && has_keys_) finish_widening();
    if (place_ < end_) find_next_block(shared_.part(number_));
    at_.advance();
    __syncwarp();
  }

 private:
  static constexpr bool kScaled = kConfig.source.eight_bit_cache();
  // Lanes that look up a block: one for each gathered row, or for each 8 rows, which is the smallest TMA box.
  static constexpr int kBlockLanes = kGathered ? 8 : 2;
  static constexpr int kBatchKeys = 32 / kBlockLanes * kMlaKeys;

  ONCHIP_INLINE Stage& stage() const { return shared_.stages[at_.stage()]; }
  ONCHIP_INLINE void acquire() const { shared_.empty[at_.stage()].wait(at_.parity() ^ 1); }

  ONCHIP_INLINE int own_key(const LoadedPart& part, int batches_ahead) const {
    const int lane = ptx::lane_here();
    const int row = kGathered ? 8 * warp_ + lane % 8 : warp_ % 4 * kWarpRows + lane % 2 * 8;
    return key_at(params_, part, place_ + batches_ahead * kBatchKeys + lane / kBlockLanes * kMlaKeys + row);
  }

  ONCHIP_INLINE void begin_part(const LoadedPart& stored) {
    const LoadedPart part = stored;
    place_ = ptx::uniform(part.first_key());
    end_ = place_ + ptx::uniform(part.steps()) * kMlaKeys;
    kv_head_ = ptx::uniform(part.kv_head);
    first_lane_ = 32 - kBlockLanes;
    const int key = own_key(part, 0);
    if constexpr (kIndexed) later_key_ = own_key(part, 1);
    if constexpr (!kIndexed) next_batch_ = slot_of(params_, part, key);

    const Gather gather(stage(), warp_);
    acquire();
#pragma unroll
    for (int round = 0; round < kGatherRounds; ++round) {
      const int row = 8 * warp_ + gather.row(round);
      const char* from = params_.q.as<const char>() + 2 * part.row(params_.work, row).in(params_.q);
      gather.copy(round, {from, from + (kVInK ? 2 * kValueDim : 0), row < part.own_rows.size()});
    }
    hand_over_gathered();
    if constexpr (kIndexed) next_batch_ = slot_of(params_, stored, key);  // the index has had time to arrive
  }

  ONCHIP_INLINE void find_next_block(LoadedPart& stored) {
    first_lane_ = (first_lane_ + kBlockLanes) % 32;
    if (first_lane_ == 0) {
      const LoadedPart part = stored;
      batch_ = {params_.pages.checked(next_batch_.page), next_batch_.token};
      if (__any_sync(ptx::kAllLanes, batch_.token >= 0 && batch_.page < 0)) stored.spoilt = true;
      next_batch_ = slot_of(params_, part, kIndexed ? later_key_ : own_key(part, 1));
      if constexpr (kIndexed) later_key_ = own_key(part, 2);
    }
  }

  // Of the next block, counting among the lanes that have looked it up.
  ONCHIP_INLINE CacheSlot slot_from(int lane) const {
    return {__shfl_sync(ptx::kAllLanes, batch_.page, first_lane_ + lane),
            __shfl_sync(ptx::kAllLanes, batch_.token, first_lane_ + lane)};
  }

  ONCHIP_INLINE GatheredRow row_at(CacheSlot slot) const {
    return {row_address<kValueElementBytes>(params_.v, slot, kv_head_), row_address<2>(params_.k, slot, kv_head_),
            slot.page >= 0};
  }

  ONCHIP_INLINE void hand_over_gathered() const {
    ptx::Barrier& full = shared_.full[at_.stage()];
    full.await_own_copies();
    __syncwarp();
    full.arrive_as_warp();
  }

  ONCHIP_INLINE void start_gather() {
    const Gather gather(stage(), warp_);
    const CacheSlot own[] = {slot_from(gather.row(0)), slot_from(gather.row(1))};
    if constexpr (kScaled) {
      const int lane = ptx::lane_here();
      const CacheSlot slot = lane % 8 < 4 ? own[0] : own[1];
      const auto* scales = reinterpret_cast<const float*>(row_address<sizeof(float)>(params_.scales, slot, kv_head_));
      scale_ = slot.page >= 0 ? scales[lane % Gather::kScaledBlocks * params_.scales.dim_stride] : 0;
    }
    acquire();
    if constexpr (kIndexed)
      shared_.listed[at_.stage()][warp_] = __ballot_sync(ptx::kAllLanes, batch_.page >= 0) >> first_lane_;
#pragma unroll
    for (int round = 0; round < kGatherRounds; ++round) {
      if constexpr (kScaled) {
        narrow_[round] = gather.copy_narrow(round, row_at(own[round]));
      } else {
        gather.copy(round, row_at(own[round]));
      }
    }
    kScaled ? prefetch_following_block() : hand_over_gathered();
  }

  // E4M3 is widened in the step that copies it, which is too soon for HBM.
  ONCHIP_INLINE void prefetch_following_block() const {
    const int first_lane = (first_lane_ + kBlockLanes) % 32;
    const CacheSlot slot = first_lane == 0 ? next_batch_ : batch_;
    if (ptx::lane_here() / kBlockLanes != first_lane / kBlockLanes || params_.pages.checked(slot.page) < 0) return;
    const GatheredRow row = row_at(slot);
#pragma unroll
    for (int at = 0; at < kValueDim; at += 128) ptx::prefetch_line(row.v + at);
    ptx::prefetch_line(row_address<sizeof(float)>(params_.scales, slot, kv_head_));
    if constexpr (kHasRope) ptx::prefetch_line(row.k + kSlabRowBytes - 1);
  }

  ONCHIP_INLINE void finish_widening() {
    ptx::wait_for_copies();
    __syncwarp();
    Gather(stage(), warp_).widen(narrow_, scale_);
    ptx::publish_shared_writes();
    __syncwarp();
    shared_.full[at_.stage()].arrive_as_warp();
  }

  // HBM loses about 1.5% when every SM asks for all that its ring can take. So the second half of a block waits for an
  // earlier stage to land. Before the first, such a wait passes at once.
  ONCHIP_INLINE void pace() const {
    const Cursor<kStages> earlier = at_.before(kVInK ? 1 : 2);
    shared_.full[earlier.stage()].wait(earlier.parity());
  }

  // Keys that are not wanted have page -1, where TMA reads zeros. In a cluster, the CTAs take turns at 16 keys each.
  ONCHIP_INLINE void copy_keys() const {
    const int half = warp_ / 4, first_row = warp_ % 4 * kWarpRows;
    // The slabs of a row lie side by side in HBM, so an ordinary head's K and V each stay with one warp.
    constexpr int kValueSlabs = kVInK ? kHalfSlabs : 2 * kHalfSlabs;
    const bool with_k = kKeySlabs > 0 && half == 0, with_v = kVInK || half == 1;
    const ptx::Eviction eviction = params_.read_once ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
    ptx::Barrier& full = shared_.full[at_.stage()];
    const auto copy_run = [&](int row, CacheSlot slot) {
      const auto copy = [&](const auto& tile, const TensorMap& map, int slab) {
        ptx::multicast_box<kCluster>(tile.slab(slab) + row * kSlabRowBytes, map,
                                     {slab * kSlabColumns, kv_head_, slot.token, slot.page}, full, eviction);
      };
      if (with_v) {
#pragma unroll
        for (int i = 0; i < kValueSlabs; ++i) copy(stage().v, params_.v_map, (kVInK ? half * kValueSlabs : 0) + i);
      }
      if (!with_k) return;
#pragma unroll
      for (int i = 0; i < kKeySlabs; ++i) copy(stage().k, params_.k_map, i);
    };
    const CacheSlot runs[] = {slot_from(0), slot_from(1)};
    acquire();
    if (params_.paced && first_row >= kMlaKeys / 2) pace();
    if (!ptx::elect_one()) return;
    full.arrive_expecting((with_v * kValueSlabs + with_k * kKeySlabs) * kWarpRows * kSlabRowBytes);
    if (warp_ % kCluster != blockIdx.x % kCluster) return;
    copy_run(first_row, runs[0]);
    if (params_.run_keys < kWarpRows) copy_run(first_row + 8, runs[1]);
  }

  MlaShared& shared_;
  const MlaParams& params_;
  const int warp_;
  Cursor<kStages> at_;
  int number_ = -1;          // of the part
  int place_ = 0, end_ = 0;  // among its keys
  int kv_head_ = 0;
  bool has_keys_ = false;  // the stage that is started holds keys, not Q

  int first_lane_ = 0;  // that has looked up the next block
  CacheSlot batch_ = {}, next_batch_ = {};
  int later_key_ = 0;
  u32 narrow_[kGatherRounds] = {};
  float scale_ = 0;
};

}  // namespace onchip
