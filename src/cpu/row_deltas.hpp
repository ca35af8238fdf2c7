// The backward preprocess: the part of the pass that needs no keys.
#pragma once

#include "cpu/buffer.hpp"
#include "cpu/tensors.hpp"

namespace onchip::cpu {

// out . d_out - d_lse for every row. The gradient of a logit is its probability times (its value . d_out - delta).
class RowDeltas {
 public:
  RowDeltas(const Backward& problem, const TileOps& ops);

  [[nodiscard]] float at(RowIndex index) const { return deltas_.data()[number_of(index)]; }

 private:
  [[nodiscard]] int64_t number_of(RowIndex index) const {
    return (int64_t{index.batch} * tokens_ + index.token) * heads_ + index.head;
  }

  int tokens_;
  int heads_;
  Buffer deltas_;
};

void write_sink_gradients(const Backward& problem, const RowDeltas& deltas);

}  // namespace onchip::cpu
