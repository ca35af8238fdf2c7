// The forward kernel's loader for a KeySource that TMA cannot serve: a warpgroup that gathers the rows itself.
// Each warp takes a quarter of a block's keys. Each lane finds one of them, and eight lanes copy 128 bytes of a row.
//
// A block is handed over only once the next one's copies are under way, or each would wait for a trip to memory.
#pragma once

#include "ptx/cp_async.cuh"
#include "sm90/forward/pages.cuh"
#include "sm90/forward/widen.cuh"

namespace onchip {

__device__ const float kUnitScale = 1;

class Gatherer {
 public:
  ONCHIP_INLINE Gatherer(ForwardShared& shared, const ForwardParams& params)
      : shared_(shared), params_(params), first_row_(ptx::uniform(threadIdx.x / 32 % 4) * (kKeys / 4)) {}

  template <typename Keys, typename Values>
  ONCHIP_INLINE void run(Keys* keys, Values* values) {
    const PagedInputs& cache = params_.paged;
    const auto begin = [&](const ForwardTile& tile) {
      block_.begin(tile, params_);
      block_.wanted.end = min(block_.wanted.end, block_.key + ptx::uniform(tile.blocks) * kKeys);
      slot_ = find();
    };
    const auto load = [&](Cursor<kStages> at) {
      block_.key += kKeys;
      const CacheSlot next = find();
      start(keys[at.stage()], shared_.k_pipeline, at, cache.k, cache.scales.k, cache.head_dim);
      finish_previous<2>(keys, shared_.k_pipeline);
      start(values[at.stage()], shared_.v_pipeline, at, cache.v, cache.scales.v, kConfig.v_dim);
      finish_previous<2>(values, shared_.v_pipeline);
      has_previous_ = true;
      previous_ = at;
      slot_ = next;
    };
    for_each_block<true>(shared_, begin, load, [&] { return first_row_ + ptx::lane_here() == 0; });
    finish_previous<1>(keys, shared_.k_pipeline);
    finish_previous<0>(values, shared_.v_pipeline);
  }

 private:
  static constexpr int kRounds = kKeys / 16;
  static constexpr bool kWidens = kConfig.source.fp8_cache();
  static constexpr int kLandedBarrier = 1 + kGroups;  // after those of the ping-pong

  ONCHIP_INLINE CacheSlot find() const {
    const int lane = ptx::lane_here();
    const int key = lane < kKeys / 4 ? block_.key + first_row_ + lane : -1;
    return CacheSlot::of(params_.paged.pages, block_.table_row, key, block_.wanted);
  }

  // Of the lane's key; null if it has none.
  ONCHIP_INLINE const float* scale_in(const View& scales) const {
    const PagedInputs& cache = params_.paged;
    if (cache.scales.dynamic) return slot_.in<float>(scales, cache.pages, block_.kv_head);
    if (cache.pages.checked(slot_.page) < 0) return nullptr;
    return scales.present() ? scales.as<const float>() + scales.offset(block_.table_row, 0, block_.kv_head)
                            : &kUnitScale;
  }

  template <int kWidth>
  ONCHIP_INLINE void start(SharedTile<kKeys, kWidth>& tile, Pipeline<kStages>& pipeline, Cursor<kStages> at,
                           const View& cache, const View& scales, int dim) const {
    using Stored = typename Either<kWidens, char, u16>::Type;
    constexpr int kLaneColumns = 16 / sizeof(Stored);
    const int lane = ptx::lane_here(), own_column = lane % 8 * kLaneColumns;
    const Stored* found = slot_.in<Stored>(cache, params_.paged.pages, block_.kv_head);
    const float* scale = kWidens ? scale_in(scales) : nullptr;
    const char* rows[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) rows[i] = address_from_lane(found, 4 * i + lane / 8);
    pipeline.acquire(at);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const u32 to = swizzled(tile.slab(own_column / kSlabColumns), first_row_ + 4 * i + lane / 8, own_column / 8 % 8);
#pragma unroll
      for (int first = 0; first < kWidth; first += 8 * kLaneColumns) {
        const int column = first + own_column;
        if (first + 8 * kLaneColumns > kWidth && column >= kWidth) continue;
        ptx::copy_16_bytes_or_zeros(to + first / kSlabColumns * tile.kSlabBytes, rows[i] + column * sizeof(Stored),
                                    rows[i] != nullptr && (kWidens || column < dim), ptx::Eviction::kNormal);
      }
    }
#pragma unroll
    for (int slab = 0; slab < tile.kSlabs && kWidens; ++slab) {
      if (lane < kKeys / 4) ptx::copy_word_or_zero(swizzled(tile.slab(slab), first_row_ + lane, 1), scale);
    }
    ptx::commit_copy_group();
  }

  // kLater groups of copies were started after that block's.
  template <int kLater, typename Tile>
  ONCHIP_INLINE void finish_previous(Tile* tiles, Pipeline<kStages>& pipeline) const {
    if (!has_previous_) return;
    ptx::wait_for_copy_groups<kLater>();
    if constexpr (kWidens) {
      ptx::named_sync<kWarpgroupThreads>(kLandedBarrier);
      widen(tiles[previous_.stage()]);
    }
    ptx::publish_shared_writes();
    __syncwarp();
    pipeline.full(previous_).arrive_as_warp();
  }

  ForwardShared& shared_;
  const ForwardParams& params_;
  const int first_row_;
  PagedBlock block_;
  CacheSlot slot_;
  bool has_previous_ = false;
  Cursor<kStages> previous_;
};

}  // namespace onchip
