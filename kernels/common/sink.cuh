#pragma once

#include "ptx/math.cuh"

namespace onchip {

// Adds a sink to a row's base-2 LSE, and to its sum of exponentials, which is total * 2^offset.
ONCHIP_INLINE void add_sink(float sink, float offset, float& lse, float& total) {
  if (sink == kMinusInfinity) return;
  total += ptx::exp2(sink - offset);
  lse = fmaxf(lse, sink) + ptx::log2(1 + ptx::exp2(-fabsf(lse - sink)));
}

}  // namespace onchip
