// Finds the SpoiltKeys of a call with a mask or a bias. A warp takes one word, and a lane one key. The cheap tests come
// first: nearly every key is either seen by the first rows tried, or finite.
#pragma once

#include "common/element.cuh"
#include "common/row_scan.cuh"
#include "portable/mask/params.h"
#include "ptx/control.cuh"
#include "ptx/math.cuh"

namespace onchip {

struct ScreenedKey {
  const ScreenKeysParams& params;
  int sequence, kv_head, key;

  ONCHIP_INLINE int first_head() const { return kv_head * params.group_heads; }

  ONCHIP_INLINE bool is_kept(int head, int row) const {
    const PreparedMask& mask = params.mask;
    const View& bias = params.bias;
    const bool unmasked = mask.words == nullptr || mask.keeps(mask.layout.plane(sequence, head), row, key);
    return unmasked & (!bias.present() ||
                       Elements<1>::read(bias, RowIndex{sequence, row, head}.in(bias, key)).x[0] != kMinusInfinity);
  }

  ONCHIP_INLINE bool is_plainly_seen(Range rows) const {
    const int own = clamped(key - params.lengths.position(0), rows.begin, rows.end - 1);
    return is_kept(first_head(), own) | is_kept(first_head(), rows.begin) | is_kept(first_head(), rows.end - 1) |
           is_kept(first_head(), (rows.begin + rows.end) / 2);
  }

  ONCHIP_INLINE bool is_seen(Range rows) const {
    if (params.rows_are_alike) rows.end = min(rows.end, rows.begin + 1);
    bool seen = false;
    for (int head = 0; head < params.distinct_heads && !seen; ++head) {
#pragma unroll 4
      for (int row = rows.begin; row < rows.end; ++row) seen |= is_kept(first_head() + head, row);
    }
    return seen;
  }

  // For the whole warp. Attention skips the blocks in which the mask keeps nothing.
  ONCHIP_INLINE bool may_be_loaded() const {
    constexpr int kReach = kMostBiasKeys + MaskLayout::kCellSide;
    const PreparedMask& mask = params.mask;
    if (mask.words == nullptr) return true;
    bool kept = false;
    for (int head = 0; head < params.distinct_heads; ++head) {
      for (int row = 32 * ptx::lane(); row < mask.layout.queries; row += 32 * 32) {
        const i64 plane = mask.layout.plane(sequence, first_head() + head);
        kept |= mask.content(plane, {row, row + 1}, {(key & -32) - kReach, (key | 31) + kReach}).kept;
      }
    }
    return __any_sync(ptx::kAllLanes, kept);
  }

  ONCHIP_INLINE bool is_finite() const {
    return row_is_finite(params.k, params.k.offset(sequence, key, kv_head), params.head_dim) &
           row_is_finite(params.v, params.v.offset(sequence, key, kv_head), params.v_dim);
  }
};

extern "C" __global__ void __launch_bounds__(ScreenKeysParams::kThreads)
    onchip_screen_keys(const __grid_constant__ ScreenKeysParams params) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because list_blocks may have none
  const SpoiltKeys& spoilt = params.spoilt;
  const i64 step = i64{gridDim.x} * ScreenKeysParams::kWarps;
  for (i64 word = i64{blockIdx.x} * ScreenKeysParams::kWarps + threadIdx.x / 32; word < params.words; word += step) {
    const RowIndex at = RowIndex::of(word, spoilt.kv_heads, spoilt.words_in_head);
    const ScreenedKey own{params, static_cast<int>(at.batch), at.token, 32 * at.head + ptx::lane()};
    const Range rows = params.visibility.rows_of(own.key, params.lengths);
    // Keys before every row's window are never read.
    bool suspect = own.key < params.lengths.keys && rows.size() > 0 && !own.is_plainly_seen(rows);
    if (__any_sync(ptx::kAllLanes, suspect))
      suspect = own.may_be_loaded() && suspect && !own.is_finite() && !own.is_seen(rows);
    const u32 bits = __ballot_sync(ptx::kAllLanes, suspect);
    if (ptx::lane() == 0) spoilt.words[word] = bits;
  }
}

}  // namespace onchip
