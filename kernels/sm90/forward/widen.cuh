// The forward kernel's loader for an E4M3 cache: it gathers the rows through registers, and widens them to Q's type.
#pragma once

#include "common/widen.cuh"
#include "sm90/forward/gather.cuh"

namespace onchip {

class Widener : RowFinder {
 public:
  using RowFinder::RowFinder;

  template <typename Keys, typename Values>
  ONCHIP_INLINE void run(Keys* keys, Values* values) {
    const PagedInputs& cache = params_.paged;
    const auto begin = [&] { fetch<kDepth>(row_in<char>(cache.k), 0); };
    walk(begin, [&](Cursor<kStages> at, CacheSlot next) {
      widen<kColumns>(keys[at.stage()], shared_.k_pipeline, at, cache.k, cache.scales.k, row_in<char>(cache.v));
      widen<kDepth>(values[at.stage()], shared_.v_pipeline, at, cache.v, cache.scales.v,
                    next.in<char>(cache.k, cache.pages, block_.kv_head));
    });
  }

 private:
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

  uint4 held_[kRounds];
};

}  // namespace onchip
