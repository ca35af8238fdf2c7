// The gradient of the bias. Many rows and heads may add to one element, so tasks of its own each take a region of it
// and recompute every score that the region stands for. The regions depend on the shapes alone.
#pragma once

#include <vector>

#include "cpu/sequences.hpp"

namespace onchip::cpu {

// In the sides of the call. Where the bias is broadcast, it has the whole side.
struct BiasRegion {
  Range batch, heads, tokens, keys;

  [[nodiscard]] std::vector<Work> work(const Attention& problem) const;
};

std::vector<BiasRegion> bias_regions(const Backward& problem);

// Float32 sums for one region.
class BiasSums {
 public:
  explicit BiasSums(const View& tensor) : tensor_(tensor) {}

  void start(const BiasRegion& region);
  void add(const Panel& panel, ScoreTile gradients);
  void write(const TileOps& ops, bool accumulate);

 private:
  [[nodiscard]] float* row(RowIndex index);

  const View& tensor_;
  BiasRegion own_;  // the region in the tensor's own sides
  std::vector<float> sums_;
};

}  // namespace onchip::cpu
