// Packs a bool mask into bits, and sums up its cells. A warp takes four rows of a span, and a lane one word of each.
#pragma once

#include "portable/mask/params.h"
#include "ptx/control.cuh"

namespace onchip {

inline constexpr int kWarps = PrepareMaskParams::kThreads / 32;
inline constexpr int kWarpRows = MaskLayout::kCellSide / kWarps;
inline constexpr int kSpanKeys = 32 * 32;

// A bit for each byte that is not 0. The product moves the top bits of the four bytes next to one another.
ONCHIP_INLINE u32 nibble(u32 bytes) {
  return ((((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) & 0x80808080) * 0x00204081 >> 28;
}

ONCHIP_INLINE u32 half_word(uint4 bytes) {
  return nibble(bytes.x) | nibble(bytes.y) << 4 | nibble(bytes.z) << 8 | nibble(bytes.w) << 12;
}

ONCHIP_INLINE void read_aligned(u32 (&words)[kWarpRows], const u8* const (&rows)[kWarpRows], int first_key) {
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const uint4* bytes = reinterpret_cast<const uint4*>(rows[r] + first_key) + 2 * ptx::lane();
    words[r] = half_word(bytes[0]) | half_word(bytes[1]) << 16;
  }
}

// Neighbouring lanes read neighbouring keys, and a vote makes the word.
ONCHIP_INLINE void read_strided(u32 (&words)[kWarpRows], const u8* const (&rows)[kWarpRows], int first_key, int keys,
                                i64 stride) {
  constexpr int kBatch = 4;
  for (int word = 0; word < 32 && first_key + 32 * word < keys; word += kBatch) {
    u8 bytes[kBatch][kWarpRows];
#pragma unroll
    for (int i = 0; i < kBatch * kWarpRows; ++i) {
      const int key = min(first_key + 32 * (word + i / kWarpRows) + ptx::lane(), keys - 1);
      bytes[i / kWarpRows][i % kWarpRows] = rows[i % kWarpRows][key * stride];
    }
#pragma unroll
    for (int i = 0; i < kBatch * kWarpRows; ++i) {
      const u32 bits = __ballot_sync(ptx::kAllLanes, bytes[i / kWarpRows][i % kWarpRows] != 0);
      if (ptx::lane() == word + i / kWarpRows) words[i % kWarpRows] = bits;
    }
  }
}

// Returns the cells of these rows alone.
ONCHIP_INLINE MaskCells pack_rows(const PrepareMaskParams& params, i64 plane, int first_query, int span) {
  const MaskLayout& layout = params.prepared.layout;
  const i64 sequence = plane / layout.heads;
  const u8* rows[kWarpRows];
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    rows[r] = params.dense.as<const u8>() +
              params.dense.offset(sequence, layout.row_of(first_query + r), plane - sequence * layout.heads);
  }
  u32 words[kWarpRows] = {};
  if (params.aligned && (span + 1) * kSpanKeys <= layout.keys) {
    read_aligned(words, rows, span * kSpanKeys);
  } else {
    read_strided(words, rows, span * kSpanKeys, layout.keys, params.dense.dim_stride);
  }

  const int word = 32 * span + ptx::lane();
  bool kept = false, hidden = false;
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    if (word >= layout.words() || first_query + r >= layout.queries) continue;
    params.prepared.row(plane, first_query + r)[word] = words[r];
    kept |= words[r] != 0;
    hidden |= words[r] != ~0U;
  }
  return {__ballot_sync(ptx::kAllLanes, kept), __ballot_sync(ptx::kAllLanes, hidden)};
}

extern "C" __global__ void __launch_bounds__(PrepareMaskParams::kThreads)
    onchip_prepare_mask(const __grid_constant__ PrepareMaskParams params) {
  __shared__ u32 kept[kWarps], hidden[kWarps];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const MaskLayout& layout = params.prepared.layout;
  const int warp = threadIdx.x / 32;
  for (i64 index = blockIdx.x; index < params.spans(); index += gridDim.x) {
    const i64 band = index / layout.spans();  // counted through all planes
    const i64 plane = band / layout.bands();
    const int first_query = static_cast<int>(band - plane * layout.bands()) * MaskLayout::kCellSide + warp * kWarpRows;
    MaskCells cells;
    if (first_query < layout.queries) cells = pack_rows(params, plane, first_query, index - band * layout.spans());
    if (ptx::lane() == 0) {
      kept[warp] = cells.kept;
      hidden[warp] = cells.hidden;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int other = 1; other < kWarps; ++other) cells = {cells.kept | kept[other], cells.hidden | hidden[other]};
      params.prepared.cells[index] = cells;
    }
    __syncthreads();
  }
}

}  // namespace onchip
