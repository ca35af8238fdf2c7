// The forward kernel's loader for a KeySource that TMA cannot serve: a warpgroup that gathers the rows itself. Each
// warp takes a quarter of a block's keys. Each lane finds one of them, and eight lanes read 128 bytes of a row.
#pragma once

#include "ptx/cp_async.cuh"
#include "sm90/forward/pages.cuh"

namespace onchip {

class RowFinder {
 public:
  ONCHIP_INLINE RowFinder(ForwardShared& shared, const ForwardParams& params)
      : shared_(shared), params_(params), first_row_(ptx::uniform(threadIdx.x / 32 % 4) * (kKeys / 4)) {}

 protected:
  static constexpr int kRounds = kKeys / 16;

  // Calls begin() for each tile, and load(at, the lane's slot in the next block) for each block.
  template <typename Begin, typename Load>
  ONCHIP_INLINE void walk(Begin begin, Load load) {
    const auto begin_tile = [&](const ForwardTile& tile) {
      block_.begin(tile, params_);
      block_.wanted.end = min(block_.wanted.end, block_.key + ptx::uniform(tile.blocks) * kKeys);
      slot_ = find();
      begin();
    };
    const auto load_block = [&](Cursor<kStages> at) {
      block_.key += kKeys;
      const CacheSlot next = find();
      load(at, next);
      slot_ = next;
    };
    for_each_block<true>(shared_, begin_tile, load_block, [&] { return first_row_ + ptx::lane_here() == 0; });
  }

  // Of the lane's key; null if it has none.
  template <typename T>
  ONCHIP_INLINE const T* row_in(const View& view) const {
    return slot_.in<T>(view, params_.paged.pages, block_.kv_head);
  }

  static ONCHIP_INLINE void hand_over(Pipeline<kStages>& pipeline, Cursor<kStages> at) {
    ptx::publish_shared_writes();
    __syncwarp();
    pipeline.full(at).arrive_as_warp();
  }

  ForwardShared& shared_;
  const ForwardParams& params_;
  const int first_row_;
  PagedBlock block_;
  CacheSlot slot_;

 private:
  ONCHIP_INLINE CacheSlot find() const {
    const int lane = ptx::lane_here();
    const int key = lane < kKeys / 4 ? block_.key + first_row_ + lane : -1;
    return CacheSlot::of(params_.paged.pages, block_.table_row, key, block_.wanted);
  }
};

// Copies 16-bit rows. A block is handed over only once the next one's copies are under way, or each would wait for a
// trip to memory.
class Gatherer : RowFinder {
 public:
  using RowFinder::RowFinder;

  template <typename Keys, typename Values>
  ONCHIP_INLINE void run(Keys* keys, Values* values) {
    const PagedInputs& cache = params_.paged;
    const auto load = [&](Cursor<kStages> at, CacheSlot) {
      start(keys[at.stage()], shared_.k_pipeline, at, cache.k, cache.head_dim);
      finish_previous<2>(shared_.k_pipeline);
      start(values[at.stage()], shared_.v_pipeline, at, cache.v, kConfig.v_dim);
      finish_previous<2>(shared_.v_pipeline);
      has_previous_ = true;
      previous_ = at;
    };
    walk([] {}, load);
    finish_previous<1>(shared_.k_pipeline);
    finish_previous<0>(shared_.v_pipeline);
  }

 private:
  template <int kWidth>
  ONCHIP_INLINE void start(SharedTile<kKeys, kWidth>& tile, Pipeline<kStages>& pipeline, Cursor<kStages> at,
                           const View& cache, int dim) const {
    const int lane = ptx::lane_here();
    const u16* found = row_in<u16>(cache);
    const char* rows[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) rows[i] = address_from_lane(found, 4 * i + lane / 8);
    pipeline.acquire(at);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const u32 to = swizzled(tile.slab(0), first_row_ + 4 * i + lane / 8, lane % 8);
#pragma unroll
      for (int slab = 0; slab < tile.kSlabs; ++slab) {
        const int column = slab * kSlabColumns + lane % 8 * 8;
        ptx::copy_16_bytes_or_zeros(to + slab * tile.kSlabBytes, rows[i] + 2 * column,
                                    rows[i] != nullptr && column < dim, ptx::Eviction::kNormal);
      }
    }
    ptx::commit_copy_group();
  }

  // kLater groups of copies were started after that block's.
  template <int kLater>
  ONCHIP_INLINE void finish_previous(Pipeline<kStages>& pipeline) const {
    if (!has_previous_) return;
    ptx::wait_for_copy_groups<kLater>();
    hand_over(pipeline, previous_);
  }

  bool has_previous_ = false;
  Cursor<kStages> previous_;
};

}  // namespace onchip
