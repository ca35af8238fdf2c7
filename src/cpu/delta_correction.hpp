// Takes the rounding of a 16-bit `out` back out of dQ.
//
// That rounding leaves an error e in a row's delta, so dS lacks e P and dQ lacks e P K, which is large if K has a mean.
// After the row's last key, the sum of its dS gives e. P K is a sixth matrix product: an estimate
// from a mean key would be cheaper, but adds error to the channels in which P K is small.
#pragma once

#include <vector>

#include "cpu/buffer.hpp"
#include "cpu/scoring.hpp"

namespace onchip::cpu {

// For one block of rows. All tiles hold 0 for hidden pairs.
class DeltaCorrection {
 public:
  DeltaCorrection(const Backward& problem, const TileOps& ops, const Scoring& scoring, int block_rows);

  void start(int64_t rows);
  // `gradients` are those of the scores after any cap.
  void add_sums(int index, const Panel& panel, ScoreTile probabilities, ScoreTile gradients);
  // `weights` are the probabilities, times the derivatives of any cap.
  void add_keys(int index, const Panel& panel, ScoreTile weights, Matrix keys);
  void apply(int index, const Panel& panel, const RowTerms& terms, const View& error_bounds, Matrix d_q) const;

 private:
  struct RowSums {
    PerRow<float> probabilities;
    PerRow<float> gradients;
  };

  const Backward& problem_;
  const TileOps& ops_;
  const Scoring& scoring_;
  std::vector<RowSums> sums_;
  MatrixBuffer weighted_keys_;  // P K
};

}  // namespace onchip::cpu
