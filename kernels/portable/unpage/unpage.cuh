// Copies the keys and values of long prefills into the workspace, with 16 bits each. A forward kernel that gathers or
// widens keys itself does so again for every tile of queries.
#pragma once

#include "common/cache_slot.cuh"
#include "common/widen.cuh"
#include "portable/unpage/params.h"
#include "ptx/global.cuh"

namespace onchip {

inline constexpr UnpageConfig kConfig = ONCHIP_CONFIG;

// A warp's job: one KV head of a run of keys. Each of the first lanes finds one key.
class UnpagedRun {
 public:
  ONCHIP_INLINE UnpagedRun(const UnpageParams& params, int sequence, int kv_head, int run, Range wanted)
      : params_(params),
        sequence_(sequence),
        kv_head_(kv_head),
        slot_(CacheSlot::of(params.pages, sequence, run * kUnpagedRunKeys + ptx::lane() % kUnpagedRunKeys, wanted)) {}

  // A key that is not wanted, or whose page does not exist, becomes zeros, or the offset of its head.
  template <bool kKeys>
  ONCHIP_INLINE void copy(u16* to) const {
    const StoredRows& from = kKeys ? params_.k : params_.v;
    constexpr int kDim = kKeys ? kConfig.head_dim : kConfig.v_dim;
    constexpr int kRowPieces = kDim / 8, kPieces = kUnpagedRunKeys * kRowPieces, kBatch = 4;
    const u8* const own = slot_.bytes_in(from.numbers, params_.pages, kv_head_, kBytes ? 1 : 2);
    const float own_scale = kIsInt8 ? int8_scale(kKeys) : 0;
#pragma unroll 1
    for (int first = 0; first < kPieces; first += 32 * kBatch) {
      uint4 pieces[kBatch];
      float scales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const u32 piece = first + 32 * i + ptx::lane(), key = piece / kRowPieces, column = piece % kRowPieces * 8;
        const char* const row = address_from_lane(own, key);
        const bool wanted = row != nullptr && piece < kPieces;
        if constexpr (kBytes) {
          const uint2 codes = ptx::load_8_bytes(row + column, wanted);
          pieces[i] = {codes.x, codes.y};
          scales[i] = kIsInt8 ? __shfl_sync(ptx::kAllLanes, own_scale, key) : scale_of(from, key, column, wanted);
        } else {
          pieces[i] = ptx::load_16_bytes(row + 2 * column, wanted);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int piece = first + 32 * i + ptx::lane();
        if constexpr (kKeys && (kIsInt8 || kConfig.offset_keys)) {
          const uint2 codes{pieces[i].x, pieces[i].y};
          const StoredKey<kConfig.format, kConfig.offset_keys, kDim, 32, 1> key(&codes, scales[i]);
          pieces[i] = key.template piece<kConfig.dtype>(0, u32(piece) % kRowPieces * 8, from.offset, kv_head_);
        } else if constexpr (kBytes) {
          pieces[i] = widened<kConfig.dtype, kConfig.format>(pieces[i].x, pieces[i].y, scales[i]);
        }
        if (piece < kPieces) reinterpret_cast<uint4*>(to)[piece] = pieces[i];
      }
    }
  }

 private:
  static constexpr bool kBytes = kConfig.format != kPlainCache;
  static constexpr bool kIsInt8 = kConfig.format == kInt8Cache;

  // Of the lane's own key.
  ONCHIP_INLINE float int8_scale(bool of_key) const {
    const float* const v_scale = slot_.in<float>(params_.v.scales, params_.pages, kv_head_);
    if (v_scale == nullptr) return 0;
    return of_key ? int8_key_scale(*slot_.in<float>(params_.k.scales, params_.pages, kv_head_), *v_scale)
                  : int8_value_scale(*v_scale, params_.has_score_function);
  }

  ONCHIP_INLINE float scale_of(const StoredRows& from, int key, int column, bool wanted) const {
    constexpr bool kByBlock = kConfig.format == kMicroscaledCache;
    if (!kByBlock && params_.static_scales) return wanted ? static_scale(from.scales, sequence_, kv_head_) : 0;
    const bool exponents = kByBlock && from.scales.dtype != kFloat32;
    const char* const row =
        address_from_lane(slot_.bytes_in(from.scales, params_.pages, kv_head_, exponents ? 1 : 4), key);
    if (!wanted) return 0;
    return block_scale(block_scale_bits(from, row, kByBlock ? column : 0, exponents), exponents);
  }

  const UnpageParams& params_;
  const int sequence_, kv_head_;
  const CacheSlot slot_;
};

// Every warp adds up the batch for itself, 32 sequences at a time, and takes its share of their runs.
extern "C" __global__ void __launch_bounds__(UnpageParams::kThreads, UnpageParams::kCtasPerSm)
    onchip_unpage(const __grid_constant__ UnpageParams params) {
  const UnpageWork& work = params.work;
  const int warp = (blockIdx.x * UnpageParams::kThreads + threadIdx.x) / 32;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  int job = warp, used = 0;
#pragma unroll 1
  for (int first = 0; first < work.sequences.count; first += 32) {
    const int index = first + ptx::lane();
    const Lengths lengths = index < work.sequences.count ? work.sequences.at(index).lengths : Lengths{};
    const Range runs = work.runs_of(lengths);
    const auto add = [&](int a, int b) { return min(a + b, work.room + 1); };
    const int end = add(used, ptx::inclusive_scan(runs.size(), add));
    const bool is_copied = runs.size() > 0 && end <= work.room;
    const int table_row = end - runs.end;
    if (warp == 0 && index < work.sequences.count) {
      params.tables.table_rows[index] = table_row;
      params.tables.copied_lengths[index] = is_copied ? lengths.keys : -1;
      params.tables.other_lengths[index] = is_copied ? -1 : lengths.keys;
    }
    used = __shfl_sync(ptx::kAllLanes, end, 31);
    const int jobs = __reduce_max_sync(ptx::kAllLanes, is_copied ? end : 0) * params.kv_heads.value();
    const int first_seen = work.visibility.first_seen(lengths);
#pragma unroll 1
    for (; job < jobs; job += gridDim.x * (UnpageParams::kThreads / 32)) {
      const int page = params.kv_heads.floor(job), kv_head = params.kv_heads.remainder(job);
      const int owner = __popc(__ballot_sync(ptx::kAllLanes, end <= page));
      const auto of_owner = [&](int own) { return __shfl_sync(ptx::kAllLanes, own, owner); };
      const UnpagedRun run(params, first + owner, kv_head, page - of_owner(table_row),
                           {of_owner(first_seen), of_owner(lengths.keys)});
      if (kv_head == 0 && ptx::lane() == 0) params.tables.counting[page] = page;
      run.copy<true>(params.k_copy + i64{job} * (kUnpagedRunKeys * kConfig.head_dim));
      run.copy<false>(params.v_copy + i64{job} * (kUnpagedRunKeys * kConfig.v_dim));
    }
  }
}

}  // namespace onchip
