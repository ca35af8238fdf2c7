// The INT8 cache, as docs/serving.md defines it. Each token and head has a float32 scale, and keys are stored rotated.
// A byte cannot hold NaN, so the scale stands for it.
#pragma once

#include "common/rotation.h"

namespace onchip::int8_cache {

inline constexpr int kMostChannels = 256;

// Magnitudes order as these bits do, with NaN above all.
ONCHIP_CONSTEXPR u32 magnitude_bits(float x) { return __builtin_bit_cast(u32, x) & 0x7fffffffU; }

// From the largest magnitude_bits() of a row. A subnormal scale would be flushed to 0.
ONCHIP_CONSTEXPR float scale_for(u32 largest) {
  return largest >= 0x7f800000U ? kNaN : max(__builtin_bit_cast(float, largest) / 127, 0x1p-126F);
}

}  // namespace onchip::int8_cache
