// The part of list_blocks that runs a mask function: the lists, and then their StoredBits.
#pragma once

#include "portable/mask/list_blocks_params.h"
#include "portable/mask/patch_content.cuh"

namespace onchip {

// One list, for a whole CTA.
template <typename Params, typename Tile>
class FunctionList {
 public:
  ONCHIP_INLINE FunctionList(const Params& params, int number)
      : params_(params),
        number_(number),
        line_(params.lists.ranks.floor(number)),
        list_(params.lists.list(line_, params.lists.ranks.remainder(number))) {}

  ONCHIP_INLINE void make() {
    const BlockLists& lists = params_.lists;
    const int rank = lists.ranks.remainder(number_);
    if (!find_tile()) {
      if (threadIdx.x == 0) list_ = {0, rank, -1, 0, 0};
      return;
    }
    __shared__ PatchClassifier<kThreads> classifier;
    __shared__ int last_written, last_kept;  // candidates
    const Range own = candidates(params_.work, tile_);
    const Range all = lists.with_turns ? Range{0, lists.capacity} : own;
    Counts counts{};
    for (int first = all.begin; first < all.end; first += kThreads) {
      const int candidate = first + threadIdx.x;
      const MaskContent content = classifier.run(test(), own.contains(candidate), lists.bits.tokens,
                                                 [&](int thread) { return patch(first + thread); });
      if (lists.with_turns && candidate < all.end) lists.turns(list_.blocks())[candidate] = content.kept;
      if (!__syncthreads_or(content.kept)) continue;
      const Counts before = count_off(counts, content);
      if (!content.kept) continue;
      write(candidate, content.hidden, before);
      if (before.kept == lists.capacity - 1) last_written = candidate;
      if (before.kept == counts.kept - 1) last_kept = candidate;
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    const bool lacks_bits = counts.kept == 0 || counts.kept > lists.capacity || counts.partial > lists.bits.slots;
    // A forward tile needs one block, and this one is all hidden.
    if (!params_.work.grid.keeps_keys && counts.kept == 0)
      list_.blocks()[counts.kept++] = ListedBlock::of(patch(0).id, true);
    if (counts.kept > lists.capacity) {
      list_.blocks()[lists.capacity - 1] = ListedBlock::of(patch(last_written).id, true);
      counts.kept = lists.capacity + last_kept - last_written;
    }
    list_ = {counts.kept, rank, tile_.sequence.index, min(counts.partial, lists.bits.slots), lacks_bits};
  }

  // The CTA is this one of those that share the list.
  ONCHIP_INLINE void store_bits(int sharer) {
    const StoredBits& bits = params_.lists.bits;
    const int groups = ceil_div(bits.tokens, kRowsAtOnce), items = list_.stored * groups;
    if (sharer * Params::kWarps >= items || !find_tile()) return;
#pragma unroll 1
    for (int item = sharer * Params::kWarps + threadIdx.x / 32; item < items;
         item += params_.ctas_in_list * Params::kWarps) {
      const int slot = quotient(item, groups), token = (item - slot * groups) * kRowsAtOnce;
      const int slot_at = bits.slot_at(number_, slot);
      const MaskPatch own = patch(bits.words[slot_at]);
#pragma unroll 1
      for (int head = 0; head < bits.heads; ++head) {
        const u32 kept = test_rows(test(), own.heads.begin + head, own.rows.begin + token, 1, own.keys.begin);
        if (own_row() < kRowsAtOnce && token + own_row() < bits.tokens)
          bits.row(slot_at, token + own_row(), head)[own_word()] = kept;
      }
    }
  }

 private:
  static constexpr int kThreads = Params::kThreads;

  struct Counts {
    int kept, partial;
  };

  ONCHIP_INLINE MaskTest<true> test() const { return {params_.mask, function_values(params_), tile_.sequence}; }

  // A rank of a packed batch may belong to no sequence.
  ONCHIP_INLINE bool find_tile() {
    const WorkGrid& grid = params_.work.grid;
    const int rank = params_.lists.ranks.remainder(number_);
    WorkItem item{{}, line_, rank};
    if (grid.sequences.packed()) {
      const int owner = grid.sequences.owner_of(rank, grid.tile_tokens, grid.keeps_keys);
      if (owner < 0) return false;
      item.sequence = grid.sequences.piece(owner);
      item.rank -= BlockLists::first_rank(grid, item.sequence);
      if (item.rank >= grid.ranks(item.sequence.lengths)) return false;
    } else {
      item = params_.lists.item(grid.sequences, line_, rank);
    }
    describe(params_.work, tile_, item);
    return true;
  }

  ONCHIP_INLINE MaskPatch patch(int candidate) const {
    MaskPatch own = patch_of(params_.work, tile_, candidate);
    own.heads.end = own.heads.begin + params_.lists.bits.heads;
    return own;
  }

  // Returns `counts` plus the blocks of earlier threads, and adds those of all threads to `counts`.
  static ONCHIP_INLINE Counts count_off(Counts& counts, MaskContent content) {
    __shared__ Counts of_warps[Params::kWarps];
    const u32 kept = __ballot_sync(ptx::kAllLanes, content.kept);
    const u32 partial = __ballot_sync(ptx::kAllLanes, content.is_partial());
    if (ptx::lane() == 0) of_warps[threadIdx.x / 32] = {__popc(kept), __popc(partial)};
    __syncthreads();
    const u32 earlier = (1U << ptx::lane()) - 1;
    Counts before;
    for (int warp = 0; warp < Params::kWarps; ++warp) {
      if (warp == threadIdx.x / 32)
        before = {counts.kept + __popc(kept & earlier), counts.partial + __popc(partial & earlier)};
      counts = {counts.kept + of_warps[warp].kept, counts.partial + of_warps[warp].partial};
    }
    return before;
  }

  ONCHIP_INLINE void write(int candidate, bool partial, Counts before) const {
    const StoredBits& bits = params_.lists.bits;
    ListedBlock block = ListedBlock::of(patch(candidate).id, partial);
    if (partial && before.partial < bits.slots) {
      block.bits_at = bits.slot_at(number_, before.partial);
      bits.words[block.bits_at] = candidate;
    }
    if (before.kept < params_.lists.capacity) list_.blocks()[before.kept] = block;
  }

  const Params& params_;
  const int number_, line_;
  BlockList& list_;
  Tile tile_;
};

}  // namespace onchip
