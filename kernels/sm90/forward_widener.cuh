// The forward kernel's loader for E4M3 pages: a warpgroup that reads them, scales them, and writes 16-bit tiles.
#pragma once

#include "sm90/forward_pages.cuh"

namespace onchip {

ONCHIP_INLINE void store_widened(u32 to, u32 low, u32 high, float scale) {
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = ptx::unpack<kFloat16>(ptx::e4m3_to_halves((i < 2 ? low : high) >> i % 2 * 16));
    pairs[i] = ptx::pack<kDtype>(x.x * scale, x.y * scale);
  }
  ptx::store_shared_16_bytes(to, pairs);
}

// A warp takes a quarter of the keys.
ONCHIP_INLINE int first_widened_row() { return ptx::uniform(threadIdx.x / 32 % 4) * (kKeys / 4); }

// Each lane has found one of them, and eight lanes read a row.
template <int kWidth>
ONCHIP_INLINE void widen_block(SharedTile<kKeys, kWidth>& tile, Pipeline<kStages>& pipeline, Cursor<kStages> at,
                               const char* found, float found_scale) {
  constexpr int kRounds = kKeys / 16;
#pragma unroll 1
  for (int first = 0; first < kWidth; first += 128) {
    const int lane = ptx::lane_here();
    const int column = first + lane % 8 * 16;
    uint4 bytes[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const char* row = address_from_lane(found, 4 * i + lane / 8);
      bytes[i] = ptx::load_16_bytes(row + column, row != nullptr && column < kWidth);
    }
    if (first == 0) pipeline.acquire(at);
    // The lanes of a row's second slab write their halves in the other order, and so to other banks.
    const bool swap = lane % 8 >= 4;
    const int piece = lane % 4 * 2 + swap;
    const int first_row = first_widened_row() + lane / 8;
    const u32 slab = tile.slab(column / kSlabColumns);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const float scale = __shfl_sync(ptx::kAllLanes, found_scale, 4 * i + lane / 8);
      const uint4 x = bytes[i];
      if (kWidth % 128 != 0 && column >= kWidth) continue;
      store_widened(swizzled(slab, first_row + 4 * i, piece), swap ? x.z : x.x, swap ? x.w : x.y, scale);
      store_widened(swizzled(slab, first_row + 4 * i, piece ^ 1), swap ? x.x : x.z, swap ? x.y : x.w, scale);
    }
  }
  ptx::publish_shared_writes();
  __syncwarp();
  pipeline.full(at).arrive_as_warp();
}

template <typename Keys, typename Values>
ONCHIP_INLINE void widen_pages(ForwardShared& shared, const ForwardParams& params, Keys* keys, Values* values) {
  if constexpr (kConfig.source.fp8_cache) {
    const PagedInputs& cache = params.paged;
    PagedBlock block;
    const auto load = [&](Cursor<kStages> at) {
      const int lane = ptx::lane_here();
      const int first = block.key + first_widened_row();
      const int key = lane < kKeys / 4 ? first + lane : -1;
      const CacheSlot slot = CacheSlot::of(cache.pages, block.table_row, key, block.wanted);
      const auto widen = [&](auto& tile, Pipeline<kStages>& pipeline, const View& numbers, const View& scales) {
        const char* row = slot.in<char>(numbers, cache.pages, block.kv_head);
        float scale = 0;
        if (row != nullptr) {
          scale = cache.scales.dynamic ? *slot.in<float>(scales, cache.pages, block.kv_head)
                                       : static_scale(scales, block.table_row, block.kv_head);
        }
        widen_block(tile, pipeline, at, row, scale);
      };
      widen(keys[at.stage()], shared.k_pipeline, cache.k, cache.scales.k);
      widen(values[at.stage()], shared.v_pipeline, cache.v, cache.scales.v);
      block.key += kKeys;
    };
    for_each_block<true>(
        shared, [&](const ForwardTile& tile) { block.begin(tile, params); }, load,
        threadIdx.x % kWarpgroupThreads == 0);
  }
}

}  // namespace onchip
