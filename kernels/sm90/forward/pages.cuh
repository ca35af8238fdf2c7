// The forward kernel's loader for 16-bit pages: a warp, of which each lane copies a run of keys within one page.
#pragma once

#include "common/cache_slot.cuh"
#include "sm90/forward/shared.cuh"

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

// Unused slots may hold NaN. In K the mask hides that, but in V it would survive P = 0. So the runs of V in which the
// wanted keys begin and end are copied key by key.
template <bool kIsKeys, int kWidth>
ONCHIP_INLINE void load_pages(ForwardShared& shared, const ForwardParams& params, const TensorMap& runs,
                              SharedTile<kKeys, kWidth> (&buffers)[kStages], Pipeline<kStages>& pipeline) {
  const int run = params.work.key_grain.value();
  PagedBlock block;
  const auto begin = [&](const ForwardTile& tile) {
    block.begin(tile, params);
    if constexpr (kIsKeys) block.wanted.begin &= -run;
  };
  const auto find = [&](int row) {
    return CacheSlot::of(params.paged.pages, block.table_row, row < kKeys ? block.key + row : -1, block.wanted);
  };
  const auto load = [&](Cursor<kStages> at) {
    const auto copy = [&](const TensorMap& map, int row, CacheSlot slot) {
      buffers[at.stage()].load_rows(map, {first_channel(), block.kv_head, slot.token, slot.page}, row,
                                    pipeline.full(at));
    };
    const auto cut_by = [&](int key) { return !kIsKeys && (key & run - 1) != 0 ? (key & -run) - block.key : kKeys; };
    int row = ptx::lane_here() * run;
    CacheSlot slot = find(row);
    ptx::Barrier& full = pipeline.acquire(at);
    if (ptx::lane() == 0) full.arrive_expecting(tile_bytes(kKeys, kWidth));
    __syncwarp();
#pragma unroll 1
    for (; row < kKeys; row += 32 * run, slot = find(row)) {
      if (row != cut_by(block.wanted.begin) && row != cut_by(block.wanted.end)) copy(runs, row, slot);
    }
    // Each half of the warp takes one end, unless both lie in one run.
    const int lane = ptx::lane_here();
    row = cut_by(lane < 16 ? block.wanted.end : block.wanted.begin);
    if (Range{0, kKeys}.contains(row) && lane % 16 < run && (lane < 16 || row != cut_by(block.wanted.end))) {
      row += lane % 16;
      copy(params.paged.single_values, row, find(row));
    }
    __syncwarp();
    block.key += kKeys;
  };
  for_each_block<kIsKeys>(shared, begin, load, [] { return ptx::lane_here() == 0; });
}

}  // namespace onchip
