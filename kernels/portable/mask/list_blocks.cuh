// Fills in the BlockLists of a masked call.
#pragma once

#include "portable/mask/function_lists.cuh"

namespace onchip {

inline constexpr ListBlocksConfig kConfig = ONCHIP_CONFIG;

template <bool kKeepsKeys>
struct Pass {
  using Work = ForwardWork;
  using Tile = ForwardTile;
};

template <>
struct Pass<true> {
  using Work = BackwardWork;
  using Tile = BackwardTile;
};

using Params = ListParams<Pass<kConfig.backward>::Work>;

// Returns `count` plus the votes of earlier lanes, and adds all the votes to `count`.
ONCHIP_INLINE int count_off(int& count, bool vote) {
  const u32 votes = __ballot_sync(ptx::kAllLanes, vote);
  const int before = count + __popc(votes & ((1U << ptx::lane()) - 1));
  count += __popc(votes);
  return before;
}

ONCHIP_INLINE void make_list(const Params& params, int line, int rank) {
  const BlockLists& lists = params.lists;
  Pass<kConfig.backward>::Tile tile;
  describe(params.work, tile, lists.item(params.work.grid.sequences, line, rank));
  const Range own = candidates(params.work, tile);
  BlockList& list = lists.list(line, rank);
  int size = 0;
  for (int first = 0; first < lists.capacity; first += 32) {
    const int candidate = first + ptx::lane();
    const MaskPatch patch = patch_of(params.work, tile, candidate);
    const MaskContent content =
        own.contains(candidate) ? params.mask.content(tile.sequence.index, patch) : MaskContent{};
    const int place = count_off(size, content.kept);
    if (content.kept) list.blocks()[place] = ListedBlock::of(patch.id, content.hidden);
    if (lists.with_turns && candidate < lists.capacity) lists.turns(list.blocks())[candidate] = content.kept;
  }
  if (ptx::lane() != 0) return;
  // A forward tile needs one block, and this one is all hidden.
  if (!kConfig.backward && size == 0) list.blocks()[size++] = ListedBlock::of(patch_of(params.work, tile, 0).id, true);
  list.size = size;
  list.rank = rank;
}

// Turns the visits to one block into their running count. list_of(rank) may be null.
template <typename ListOf>
ONCHIP_INLINE void count_turns(const BlockLists& lists, int ranks, int candidate, ListOf list_of) {
  int visitors = 0;
  for (int first = 0; first < ranks; first += 32) {
    const int rank = first + ptx::lane();
    BlockList* const list = rank < ranks ? list_of(rank) : nullptr;
    const int before = count_off(visitors, list != nullptr && lists.turns(list->blocks())[candidate] != 0);
    if (list != nullptr) lists.turns(list->blocks())[candidate] = before;
  }
}

ONCHIP_INLINE void count_turns(const Params& params, int line, int candidate) {
  const BlockLists& lists = params.lists;
  const WorkGrid& grid = params.work.grid;
  if (!grid.sequences.packed())
    return count_turns(lists, lists.ranks.value(), candidate, [&](int rank) { return &lists.list(line, rank); });
  for (int index = 0; index < grid.sequences.count; ++index) {
    const Sequence sequence = grid.sequences.piece(index);
    if (candidate >= sequence.lengths.queries) continue;
    count_turns(lists, grid.ranks(sequence.lengths), candidate, [&](int rank) {
      return lists.of_packed(grid, {sequence, line, rank});
    });
  }
}

// Sorts a line by counting the tiles that go before this one.
ONCHIP_INLINE void place_tile(const BlockLists& lists, int line, int rank) {
  const int size = lists.list(line, rank).size;
  int place = 0;
  for (int other = ptx::lane(); other < lists.ranks.value(); other += 32) {
    place += lists.list(line, other).size + (other < rank) > size;
  }
  place = __reduce_add_sync(ptx::kAllLanes, place);
  if (ptx::lane() == 0) lists.list(line, place).rank = rank;
}

template <typename Own = Params>
ONCHIP_INLINE void run_function(const Own& params) {
  const int sharers = params.across ? params.ctas_in_list : 1;
  for (i64 cta = blockIdx.x; cta < params.lists.count() * sharers; cta += gridDim.x) {
    const int number = quotient(cta, sharers);
    FunctionList<Own, Pass<kConfig.backward>::Tile> list(params, number);
    params.across ? list.store_bits(cta - number * sharers) : list.make();
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(Params::kThreads, kConfig.function.masks ? 2 : 3)
    onchip_list_blocks(const __grid_constant__ WithFunctions<Params> argument) {
  const Params& params = argument.params;
  ptx::let_next_kernel_start();
  if (!params.runs_beside_previous) ptx::wait_for_previous_kernel();
  if constexpr (kConfig.function.masks) run_function(params);
  const i64 warps = kConfig.function.masks && !params.across ? 0 : params.warps();
  const i64 step = i64{gridDim.x} * Params::kWarps;
  for (i64 warp = i64{blockIdx.x} * Params::kWarps + threadIdx.x / 32; warp < warps; warp += step) {
    const int line = warp / params.warps_in_line();
    const int in_line = warp - i64{line} * params.warps_in_line();
    if (!kConfig.function.masks && !params.across) {
      make_list(params, line, in_line);
    } else if (kConfig.backward) {
      count_turns(params, line, in_line);
    } else {
      place_tile(params.lists, line, in_line);
    }
  }
  // So that this kernel's end implies the end of the one before.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

}  // namespace onchip
