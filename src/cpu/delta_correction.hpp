// Finds the rows whose dQ suffers from the rounding of a 16-bit `out`.
//
// That rounding leaves an error e in a row's delta, so dS lacks e P and dQ lacks e P K, which is large if K has a mean.
// After the row's last key, the sum of its dS gives e. P K takes two more matrix products, so a bound on its norm
// decides which rows get it. An estimate from a mean key would add error to the channels in which P K is small.
#pragma once

#include <vector>

#include "cpu/sequences.hpp"

namespace onchip::cpu {

// For one block of rows.
class DeltaCorrection {
 public:
  DeltaCorrection(const Backward& problem, const TileOps& ops, const View& error_bounds)
      : problem_(problem), ops_(ops), error_bounds_(error_bounds) {}

  void start(int64_t rows) { sums_.assign(ceil_div<int64_t>(rows, kPanelRows), {}); }
  void load_keys(Range tile, Matrix keys);
  // `gradients` are those of the modified scores. Both tiles hold 0 for hidden pairs.
  void add(int index, const Panel& panel, ScoreTile probabilities, ScoreTile gradients);
  // For each row, the multiple of its softmax-weighted mean key that dQ lacks, or 0 if dQ is to stay as it is.
  [[nodiscard]] PerRow<float> factors(int index, const Panel& panel, const RowTerms& terms, Matrix d_q) const;

 private:
  const Backward& problem_;
  const TileOps& ops_;
  const View& error_bounds_;
  std::vector<RowSums> sums_;
  std::array<float, kTileKeys> key_norms_{};
  int first_key_ = 0;
};

}  // namespace onchip::cpu
