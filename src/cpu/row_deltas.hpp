// The backward preprocess: the part of the pass that needs no keys.
#pragma once

#include "cpu/tensors.hpp"

namespace onchip::cpu {

// The spacing of a 16-bit tensor's numbers at 1.
inline float epsilon_of(const View& tensor) { return tensor.dtype == ONCHIP_BFLOAT16 ? 0x1p-7F : 0x1p-10F; }

// out . d_out - d_lse for every row. The gradient of a logit is its probability times (its value . d_out - delta).
// `error_bounds` is optional, and gets a bound on what the rounding of a 16-bit `out` has done to each.
void write_row_deltas(const Backward& problem, const TileOps& ops, const View& deltas, const View& error_bounds);

void write_sink_gradients(const Backward& problem, const View& deltas);

}  // namespace onchip::cpu
