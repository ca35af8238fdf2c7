// Finds the MLA kernel's keys: from a place among a part's keys to a position in the sequence, and on to a slot.
#pragma once

#include "common/cache_slot.cuh"
#include "ptx/global.cuh"
#include "sm90/mla/shared.cuh"

namespace onchip {

// -1 outside the part. A TMA box starts at a lane's key even if only later ones count.
ONCHIP_INLINE int key_at(const MlaParams& params, const LoadedPart& part, int place) {
  const Range loaded{kGathered ? part.keys.begin : part.keys.begin & -params.run_keys, part.keys.end};
  if (!loaded.contains(place)) return -1;
  if constexpr (kIndexed) {
    const RowIndex list{part.sequence.q_origin, params.work.group_heads.floor(part.rows.begin), part.kv_head};
    return params.indices.as<const int>()[list.in(params.indices, place)];
  } else {
    return place;
  }
}

ONCHIP_INLINE CacheSlot slot_of(const MlaParams& params, const LoadedPart& part, int key) {
  const Sequences& sequences = params.work.sequences;
  if (kIndexed && (key < -1 || key >= part.sequence.lengths.keys)) return {-1, 0};  // as a bad page
  const Range wanted = kIndexed ? part.seen : Range{0, kMaxTokens};
  if (sequences.is_paged || !sequences.packed()) return CacheSlot::of(params.pages, part.sequence.index, key, wanted);
  return wanted.contains(key) ? CacheSlot{0, part.sequence.kv_origin + key} : CacheSlot{-1, -1};
}

template <int kElementBytes>
ONCHIP_INLINE const char* row_address(const View& view, CacheSlot slot, int kv_head) {
  // Unsigned factors take half the instructions.
  return view.as<const char>() + view.offset(u32(slot.page), u32(slot.token), u32(kv_head)) * kElementBytes;
}

// The whole CTA calls this, and shares out the lines of the block.
ONCHIP_INLINE void prefetch_block(const MlaParams& params, const LoadedPart& part, int block) {
  constexpr int kKeyThreads = MlaConfig::kThreads / kMlaKeys;
  const int place = part.first_key() + block * kMlaKeys + threadIdx.x / kKeyThreads;
  const CacheSlot slot = slot_of(params, part, key_at(params, part, place));
  if (params.pages.checked(slot.page) < 0) return;
  const char* row = row_address<kLatentElementBytes>(params.latent, slot, part.kv_head);
  for (int at = threadIdx.x % kKeyThreads * 128; at < kValueDim * kLatentElementBytes; at += kKeyThreads * 128) {
    ptx::prefetch_line(row + at);
  }
  if (kHasRope && threadIdx.x % kKeyThreads == kKeyThreads - 1)
    ptx::prefetch_line(row_address<2>(params.rope, slot, part.kv_head));
}

}  // namespace onchip
