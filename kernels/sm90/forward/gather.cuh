// The forward kernel's loader for a KeySource that TMA cannot serve: a warpgroup that gathers the rows itself. Each
// warp takes a quarter of a block's keys. Each lane finds one of them, and eight lanes read 128 bytes of a row.
#pragma once

#include "common/widen.cuh"
#include "ptx/cp_async.cuh"
#include "sm90/forward/pages.cuh"

namespace onchip {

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
      if constexpr (kConfig.source.fp8_cache()) fetch<kDepth>(row_in<char>(cache.k), 0);
    };
    const auto load = [&](Cursor<kStages> at) {
      block_.key += kKeys;
      const CacheSlot next = find();
      if constexpr (kConfig.source.fp8_cache()) {
        widen<kColumns>(keys[at.stage()], shared_.k_pipeline, at, cache.k, cache.scales.k, row_in<char>(cache.v));
        widen<kDepth>(values[at.stage()], shared_.v_pipeline, at, cache.v, cache.scales.v,
                      next.in<char>(cache.k, cache.pages, block_.kv_head));
      } else {
        copy(keys[at.stage()], shared_.k_pipeline, at, row_in<u16>(cache.k), cache.head_dim);
        copy(values[at.stage()], shared_.v_pipeline, at, row_in<u16>(cache.v), kConfig.v_dim);
      }
      slot_ = next;
    };
    for_each_block<true>(shared_, begin, load, [&] { return first_row_ + ptx::lane_here() == 0; });
  }

 private:
  static constexpr int kRounds = kKeys / 16;

  ONCHIP_INLINE CacheSlot find() const {
    const int lane = ptx::lane_here();
    const int key = lane < kKeys / 4 ? block_.key + first_row_ + lane : -1;
    return CacheSlot::of(params_.paged.pages, block_.table_row, key, block_.wanted);
  }

  template <typename T>
  ONCHIP_INLINE const T* row_in(const View& view) const {
    return slot_.in<T>(view, params_.paged.pages, block_.kv_head);
  }

  static ONCHIP_INLINE void hand_over(Pipeline<kStages>& pipeline, Cursor<kStages> at) {
    ptx::publish_shared_writes();
    __syncwarp();
    pipeline.full(at).arrive_as_warp();
  }

  template <int kWidth>
  ONCHIP_INLINE void copy(SharedTile<kKeys, kWidth>& tile, Pipeline<kStages>& pipeline, Cursor<kStages> at,
                          const u16* found, int dim) const {
    const int lane = ptx::lane_here();
    pipeline.acquire(at);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const char* row = address_from_lane(found, 4 * i + lane / 8);
#pragma unroll
      for (int slab = 0; slab < tile.kSlabs; ++slab) {
        const int column = slab * kSlabColumns + lane % 8 * 8;
        ptx::copy_16_bytes_or_zeros(swizzled(tile.slab(slab), first_row_ + 4 * i + lane / 8, lane % 8),
                                    row + 2 * column, row != nullptr && column < dim, ptx::Eviction::kNormal);
      }
    }
    ptx::wait_for_copies();
    hand_over(pipeline, at);
  }

  ONCHIP_INLINE void fetch_round(int i, const char* found, int first_column, int width) {
    const int lane = ptx::lane_here();
    const int column = first_column + lane % 8 * 16;
    const char* row = address_from_lane(found, 4 * i + lane / 8);
    held_[i] = ptx::load_16_bytes(row + column, row != nullptr && column < width);
  }

  template <int kWidth>
  ONCHIP_INLINE void fetch(const char* found, int first_column) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) fetch_round(i, found, first_column, kWidth);
  }

  // Scales E4M3 rows into a 16-bit tile, 128 columns at a time. As each round's registers come free, they start to load
  // the next columns, or those of the `following` rows.
  template <int kFollowingWidth, int kWidth>
  ONCHIP_INLINE void widen(SharedTile<kKeys, kWidth>& tile, Pipeline<kStages>& pipeline, Cursor<kStages> at,
                           const View& numbers, const View& scales, const char* following) {
    const PagedInputs& cache = params_.paged;
    float own_scale = 0;
    if (cache.pages.checked(slot_.page) >= 0) {
      own_scale =
          cache.scales.dynamic ? *row_in<float>(scales) : static_scale(scales, block_.table_row, block_.kv_head);
    }
    pipeline.acquire(at);
#pragma unroll
    for (int first = 0; first < kWidth; first += 128) {
      const bool is_last = first + 128 >= kWidth;
      const char* upcoming = is_last ? following : row_in<char>(numbers);
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int lane = ptx::lane_here();
        const int column = first + lane % 8 * 16, row = first_row_ + 4 * i + lane / 8;
        const float scale = __shfl_sync(ptx::kAllLanes, own_scale, 4 * i + lane / 8);
        // The lanes of a row's second slab write their halves in the other order, and so to other banks.
        const bool swap = lane % 8 >= 4;
        const u32 to = swizzled(tile.slab(column / kSlabColumns), row, lane % 4 * 2 + swap);
        const uint4 x = held_[i];
        if (first + 128 <= kWidth || column < kWidth) {
          store_widened<kDtype>(to, swap ? x.z : x.x, swap ? x.w : x.y, scale);
          store_widened<kDtype>(to ^ 16, swap ? x.x : x.z, swap ? x.y : x.w, scale);
        }
        fetch_round(i, upcoming, is_last ? 0 : first + 128, is_last ? kFollowingWidth : kWidth);
        __syncwarp();  // or the compiler interleaves the rounds, and spills
      }
    }
    hand_over(pipeline, at);
  }

  ForwardShared& shared_;
  const ForwardParams& params_;
  const int first_row_;
  PagedBlock block_;
  CacheSlot slot_;
  uint4 held_[kRounds];
};

}  // namespace onchip
