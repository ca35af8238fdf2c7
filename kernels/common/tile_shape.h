// The layout of tiles in shared memory, which the planner and the kernels must agree on.
#pragma once

#include "common/view.h"

namespace onchip {

// A tile of 16-bit elements is stored as slabs of 64 columns: the widest row that the hardware swizzles.
inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabRowBytes = 128;

// The epilogue stages 16 rows of one slab for each consumer warp, so that it can store whole lines of global memory.
inline constexpr int kStagingBytes = 16 * kSlabRowBytes;

// A bias is copied as 16-bit columns, two to a float32. Without a bias the dtype is 0.
ONCHIP_CONSTEXPR int bias_width(int dtype) { return dtype == kFloat32 ? 2 : min(dtype, 1); }

ONCHIP_CONSTEXPR int tile_bytes(int rows, int columns) {
  return ceil_div(columns, kSlabColumns) * rows * kSlabRowBytes;
}

// The address of 16-byte piece `piece` of a row of a slab. The swizzle spreads a column of pieces over all banks.
ONCHIP_CONSTEXPR u32 swizzled(u32 slab, int row, int piece) {
  return slab + row * kSlabRowBytes + (piece ^ row % 8) * 16;
}

}  // namespace onchip
