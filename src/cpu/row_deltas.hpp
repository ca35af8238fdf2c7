// The backward preprocess: the part of the pass that needs no keys.
#pragma once

#include "cpu/tensors.hpp"

namespace onchip::cpu {

// out . d_out - d_lse for every row. The gradient of a logit is its probability times (its value . d_out - delta).
void write_row_deltas(const Backward& problem, const TileOps& ops, const View& deltas);

void write_sink_gradients(const Backward& problem, const View& deltas);

}  // namespace onchip::cpu
