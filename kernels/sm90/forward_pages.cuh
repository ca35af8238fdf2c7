// The forward kernel's loader for 16-bit pages: a warp, of which each lane copies a run of keys within one page.
#pragma once

#include "common/cache_slot.cuh"
#include "sm90/forward_shared.cuh"

namespace onchip {

// Where a loader stands in a paged tile.
struct PagedBlock {
  int table_row, kv_head, key;
  Range wanted;

  ONCHIP_INLINE void begin(const ForwardTile& tile, const ForwardParams& params) {
    const int* rows = params.paged.table_rows;
    table_row = ptx::uniform(rows == nullptr ? tile.sequence.index : rows[tile.sequence.index]);
    kv_head = ptx::uniform(tile.kv_head);
    key = ptx::uniform(tile.first_key);
    wanted = {ptx::uniform(tile.first_seen), ptx::uniform(tile.sequence.lengths.keys)};
  }
};

// A page's unused slots may hold NaN, so a run must stop at the sequence's end. Its map has two sides of tokens with
// the same stride, and starts one run before the cache: the first side is a run long and ends the copy, as it reads
// zeros past its end, and the second moves it to its place.
template <bool kRequests, int kWidth>
ONCHIP_INLINE void load_pages(ForwardShared& shared, const ForwardParams& params, const TensorMap& map,
                              SharedTile<kKeys, kWidth> (&buffers)[kStages], Pipeline<kStages>& pipeline) {
  const int run = params.work.key_grain.value();
  PagedBlock block;
  const auto begin = [&](const ForwardTile& tile) {
    block.begin(tile, params);
    block.wanted.begin &= -run;
  };
  const auto find = [&](int row) {
    return CacheSlot::of(params.paged.pages, block.table_row, row < kKeys ? block.key + row : -1, block.wanted);
  };
  const auto load = [&](Cursor<kStages> at) {
    int row = ptx::lane() * run;
    CacheSlot slot = find(row);
    ptx::Barrier& full = pipeline.acquire(at);
    if (ptx::lane() == 0) full.arrive_expecting(tile_bytes(kKeys, kWidth));
    __syncwarp();
#pragma unroll 1
    for (; row < kKeys; row += 32 * run, slot = find(row)) {
      const int kept = clamped(block.wanted.end - block.key - row, 0, run);
#pragma unroll
      for (int slab = 0; slab < buffers[0].kSlabs; ++slab) {
        ptx::load_box(buffers[at.stage()].slab(slab) + row * kSlabRowBytes, map,
                      {slab * kSlabColumns, run - kept, slot.token + kept, block.kv_head, slot.page}, full);
      }
    }
    __syncwarp();
    block.key += kKeys;
  };
  for_each_block<kRequests>(shared, begin, load, ptx::lane() == 0);
}

}  // namespace onchip
