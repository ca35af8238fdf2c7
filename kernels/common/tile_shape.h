// Sizes of tiles in shared memory, which the planner and the kernels must agree on.
#pragma once

#include "common/view.h"

namespace onchip {

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kMaxSharedBytes = 227 * 1024;

// A tile of 16-bit elements is stored as slabs of 64 columns: the widest row that the hardware swizzles.
inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabRowBytes = 128;

// Each consumer warp turns 16 rows of one slab at a time from its registers into whole lines of global memory.
inline constexpr int kStagingBytes = 16 * kSlabRowBytes;

// Barriers and work descriptions.
inline constexpr int kControlBytes = 1024;

ONCHIP_CONSTEXPR int tile_bytes(int rows, int columns) {
  return ceil_div(columns, kSlabColumns) * rows * kSlabRowBytes;
}

// The copy engine sees a bias as 16-bit columns, two to a float32. Without a bias the dtype is 0.
ONCHIP_CONSTEXPR int bias_width(int dtype) { return dtype == kFloat32 ? 2 : min(dtype, 1); }

}  // namespace onchip
