// Sizes that Hopper's kernels and their planner must agree on.
#pragma once

#include "common/tile_shape.h"

namespace onchip {

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupThreads = 128;

// Of a warp's 16 rows of float32 scores.
ONCHIP_CONSTEXPR int swapped_bytes(int columns) { return 16 * columns * 4; }

// Barriers and work descriptions.
inline constexpr int kControlBytes = 1024;

}  // namespace onchip
