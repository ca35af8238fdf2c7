// Finds the SpoiltKeys of a call with a mask or a bias. A warp takes one word at a time, and a lane one key. The cheap
// tests come first: nearly every key is either seen by the first rows tried, or finite.
#pragma once

#include "common/element.cuh"
#include "common/mask_test.cuh"
#include "common/row_scan.cuh"
#include "portable/mask/params.h"
#include "ptx/control.cuh"
#include "ptx/math.cuh"

namespace onchip {

inline constexpr ScreenKeysConfig kConfig = ONCHIP_CONFIG;
inline constexpr bool kMaskFunction = kConfig.function.masks;

struct ScreenedKey {
  const ScreenKeysParams& params;
  Sequence sequence;
  int kv_head, key;

  ONCHIP_INLINE MaskTest<kMaskFunction> test() const { return {params.mask, function_values(params), sequence}; }

  ONCHIP_INLINE int first_head() const { return kv_head * params.group_heads; }

  ONCHIP_INLINE bool is_kept(int head, int row) const {
    const View& bias = params.bias;
    return test().keeps(head, row, key) &
           (!bias.present() ||
            Elements<1>::read(bias, RowIndex{sequence.index, row, head}.in(bias, key)).x[0] != kMinusInfinity);
  }

  ONCHIP_INLINE bool is_plainly_seen(Range rows) const {
    const int own = clamped(key - sequence.lengths.position(0), rows.begin, rows.end - 1);
    return is_kept(first_head(), own) | is_kept(first_head(), rows.begin) | is_kept(first_head(), rows.end - 1) |
           is_kept(first_head(), (rows.begin + rows.end) / 2);
  }

  ONCHIP_INLINE bool is_seen(Range rows) const {
    if (params.rows_are_alike) rows.end = min(rows.end, rows.begin + 1);
    const MaskPatch column{0, {first_head(), first_head() + params.distinct_heads}, rows, {key, key + 1}};
    if (kMaskFunction && !test().bounds(column).kept) return false;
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
    if (kMaskFunction || mask.words == nullptr) return true;
    bool kept = false;
    for (int head = 0; head < params.distinct_heads; ++head) {
      for (int row = 32 * ptx::lane(); row < mask.layout.queries; row += 32 * 32) {
        const i64 plane = mask.layout.plane(sequence.index, first_head() + head);
        kept |= mask.content(plane, {row, row + 1}, {(key & -32) - kReach, (key | 31) + kReach}).kept;
      }
    }
    return __any_sync(ptx::kAllLanes, kept);
  }

  ONCHIP_INLINE bool is_finite() const {
    if (kMaskFunction && !params.k.present()) return false;
    return row_is_finite(params.k, params.k.offset(sequence.kv_origin, key, kv_head), params.head_dim) &
           row_is_finite(params.v, params.v.offset(sequence.kv_origin, key, kv_head), params.v_dim);
  }
};

// A word of a packed batch that belongs to no sequence gets keys that do not exist.
ONCHIP_INLINE ScreenedKey key_of(const ScreenKeysParams& params, int batch, int kv_head, int word) {
  const Sequences& all = params.sequences;
  if (!kMaskFunction || !params.spoilt.packed) return {params, all.at(batch), kv_head, 32 * word + ptx::lane()};
  const int owner = all.owner_of(word, Divisor(32), true);
  const Sequence sequence = owner < 0 ? Sequence{} : all.piece(owner);
  const int in_sequence = min(word - sequence.kv_origin / 32 - sequence.index, kMaxTokens / 32 + 1);
  return {params, sequence, kv_head, 32 * in_sequence + ptx::lane()};
}

ONCHIP_INLINE u32 screen(const ScreenedKey& own) {
  const Range rows = own.params.visibility.rows_of(own.key, own.sequence.lengths);
  // Keys before every row's window are never read.
  bool suspect = own.key < own.sequence.lengths.keys && rows.size() > 0 && !own.is_plainly_seen(rows);
  if (__any_sync(ptx::kAllLanes, suspect))
    suspect = own.may_be_loaded() && suspect && !own.is_finite() && !own.is_seen(rows);
  return __ballot_sync(ptx::kAllLanes, suspect);
}

extern "C" __global__ void __launch_bounds__(ScreenKeysParams::kThreads, kMaskFunction ? 2 : 4)
    onchip_screen_keys(const __grid_constant__ WithFunctions<ScreenKeysParams> argument) {
  const ScreenKeysParams& params = argument.params;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because list_blocks may have none
  const SpoiltKeys& spoilt = params.spoilt;
  const i64 step = i64{gridDim.x} * ScreenKeysParams::kWarps;
  for (i64 warp = i64{blockIdx.x} * ScreenKeysParams::kWarps + threadIdx.x / 32; warp < params.warps; warp += step) {
    const RowIndex at = RowIndex::of(warp, spoilt.kv_heads, params.warps_in_head);
    u32* const words = spoilt.words + (at.batch * spoilt.kv_heads + at.token) * spoilt.words_in_head;
    const bool is_paged = kMaskFunction && params.sequences.is_paged;
    const int end = is_paged ? ceil_div(params.sequences.at(at.batch).lengths.keys, 32) : at.head + 1;
#pragma unroll 1
    for (int word = at.head; word < end; word += params.warps_in_head) {
      const u32 bits = screen(key_of(params, at.batch, at.token, word));
      if (ptx::lane() == 0) words[word] = bits;
    }
  }
}

}  // namespace onchip
