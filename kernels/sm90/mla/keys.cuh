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

// The whole CTA calls this. Each thread brings one of the part's first keys into L2.
ONCHIP_INLINE void prefetch_first_keys(const MlaParams& params, const LoadedPart& part) {
  if (threadIdx.x >= params.prefetched_blocks * kMlaKeys) return;
  const CacheSlot slot = slot_of(params, part, key_at(params, part, part.first_key() + threadIdx.x));
  if (params.pages.checked(slot.page) < 0) return;
  const auto lines = [](const char* row, int bytes) {
#pragma unroll
    for (int at = 0; at < bytes; at += kSlabRowBytes) ptx::prefetch_line(row + at);
  };
  lines(row_address<kValueElementBytes>(params.v, slot, part.kv_head), kValueDim * kValueElementBytes);
  lines(row_address<2>(params.k, slot, part.kv_head), kKeySlabs * kSlabRowBytes);
}

}  // namespace onchip
