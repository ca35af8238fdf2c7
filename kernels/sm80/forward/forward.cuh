// The forward kernel on mma.sync. All warps both load and compute: V arrives during Q K^T, and the next K during the
// softmax and P V. Where V is part of K, the two buffers take turns instead.
#pragma once

#include "sm80/forward/keys.cuh"
#include "sm80/forward/warp.cuh"

namespace onchip::sm80 {

// A tile of one token, whose blocks are parts of its list.
ONCHIP_INLINE void describe_listed(ForwardTile& tile, const ForwardParams& params, const WorkItem& item) {
  const ForwardWork& work = params.work;
  work.describe(tile, item);
  const int all = ceil_div(params.lists.top_k, kKeys);
  const Range own{work.splits.floor(all * tile.split), work.splits.floor(all * (tile.split + 1))};
  const bool has_keys = own.size() > 0 && tile.sequence.lengths.keys > 0;
  tile.blocks = has_keys ? own.size() : 1;
  tile.first_key = (has_keys ? own.begin : all) * kKeys;
}

ONCHIP_INLINE void describe(QueryTile& tile, const ForwardParams& params, const WorkItem& item) {
  if constexpr (kIndexed) {
    describe_listed(tile, params, item);
  } else if constexpr (kScore.mask || kBiased) {
    ArrangedForwardWork<kScore.mask, kMaskFunction, kBiased>{params.work, params.masks.lists}.describe(tile, item);
  } else {
    params.work.describe(tile, item);
  }
  // decode_combine checks the other paged sequences.
  const Sequences& all = params.work.grid.sequences;
  tile.has_bad_bounds = (kIndexed || !kConfig.source.paged()) && all.count > 0 && !all.is_sound(tile.sequence.index);
}

ONCHIP_INLINE void wait_for_loads() {
  ptx::wait_for_copies();
  __syncthreads();
}

using Loader = Either<kQuantized, QuantizedLoader, KeyLoader>::Type;

// One block of a tile, in the order of loads that suits its keys. It begins once the block's K has arrived.
struct Step {
  ForwardShared& shared;
  Loader& loader;
  ForwardWarp& warp;
  ListedBlock block;
  int number;
  bool has_next;

  ONCHIP_INLINE void with_v_in_k() const {
    auto &keys = shared.k[number % 2], &next_keys = shared.k[1 - number % 2];
    ptx::commit_copy_group();
    if (has_next) loader.start_keys(next_keys);
    ptx::commit_copy_group();
    loader.find(number + 2);
    if (warp.exists()) warp.multiply_keys(block, keys);
    if constexpr (kBiased) ptx::wait_for_copy_groups<1>();
    if constexpr (kBiased || kSharers > 1) __syncthreads();
    if (warp.exists()) warp.attend(block, loader.listed(number), keys);
    if (has_next) loader.finish_keys(next_keys);
  }

  // These loads have no branch, and so can stand inside the products.
  ONCHIP_INLINE void with_contiguous_keys() const {
    const auto start_values = [&] { loader.start_values(shared.v[0]); };
    const auto start_keys = [&] { loader.start_keys(shared.k[0], has_next); };
    warp.exists() ? warp.multiply_keys(block, shared.k[0], early(start_values)) : start_values();
    loader.find(number + 1);
    wait_for_loads();
    // With the output of 32 wide rows and their scores, no register is left for addresses.
    if constexpr (kTall > 1 && kColumns > 64) {
      if (has_next) loader.start_keys(shared.k[0]);
      if (warp.exists()) warp.attend(block, nullptr, shared.v[0]);
    } else {
      warp.exists() ? warp.attend(block, nullptr, shared.v[0], early(start_keys)) : start_keys();
    }
  }

  ONCHIP_INLINE void with_found_keys() const {
    loader.start_values(shared.v[0]);
    loader.find(number + 1);
    if (warp.exists()) warp.multiply_keys(block, shared.k[0]);
    loader.finish_values(shared.v[0]);
    wait_for_loads();
    if (has_next) loader.start_keys(shared.k[0]);
    if (warp.exists()) warp.attend(block, loader.listed(number), shared.v[0]);
    if (has_next) loader.finish_keys(shared.k[0]);
  }
};

ONCHIP_INLINE void run_tile(ForwardShared& shared, const ForwardParams& params, const QueryTile& tile) {
  Loader loader(shared, params, tile);
  loader.find(0);
  if constexpr (kBits.source != EightBits::kRoundsQueries) {
    shared.q.load<kThreads, kQuantized ? kConfig.depth() : kConfig.head_dim - kHeld>(
        [&](int row) { return query_of(params, tile, row, kHeld); });
  }
  loader.start_keys(shared.k[0]);
  ForwardWarp warp(shared, params, tile);
  loader.finish_keys(shared.k[0]);
  if constexpr (kVInK) loader.find(1);

#pragma unroll 1
  for (int number = 0; number < tile.blocks; ++number) {
    const Step step{shared, loader, warp, block_of(params, tile, number), number, number + 1 < tile.blocks};
    wait_for_loads();
    if constexpr (kBiased) {
      load_bias<kThreads>(shared.bias[0], params.masks.bias, tile.sequence.index, step.block.id(),
                          [&](int row) { return row_of(params.work, tile, row); });
    }
    kVInK ? step.with_v_in_k() : Loader::kFindsRows ? step.with_found_keys() : step.with_contiguous_keys();
  }
  ptx::wait_for_copies();  // the rows leave through these buffers
  const bool spoilt = __syncthreads_or(loader.has_bad_key()) || tile.has_bad_bounds;
  if (warp.exists()) warp.store(spoilt);
}

extern "C" __global__ void __launch_bounds__(kThreads, 256 / kThreads)
    onchip_forward_sm80(const __grid_constant__ WithFunctions<ForwardParams> argument) {
  const ForwardParams& params = argument.params;
  extern __shared__ ForwardShared forward_shared[];
  ForwardShared& shared = forward_shared[0];
  shared.scheduler.init();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because the decode kernel relies on that for its own
  const auto describe_tile = [&](QueryTile& tile, const WorkItem& item) { describe(tile, params, item); };
  const auto draw = [](int drawn) { return static_cast<int>(blockIdx.x + drawn * gridDim.x); };
#pragma unroll 1
  while (shared.scheduler.advance(params.work.grid, draw, describe_tile))
    run_tile(shared, params, shared.scheduler.tile());
}

}  // namespace onchip::sm80
