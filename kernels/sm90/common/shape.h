// Sizes that Hopper's kernels and their planner must agree on.
#pragma once

#include "common/tile_shape.h"

namespace onchip {

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupThreads = 128;

// The epilogue stages 16 rows of one slab for each consumer warp, so that it can store whole lines of global memory.
inline constexpr int kStagingBytes = 16 * kSlabRowBytes;

// Barriers and work descriptions.
inline constexpr int kControlBytes = 1024;

// TMA sees a bias as 16-bit columns, two to a float32. Without a bias the dtype is 0.
ONCHIP_CONSTEXPR int bias_width(int dtype) { return dtype == kFloat32 ? 2 : min(dtype, 1); }

}  // namespace onchip
