// A rough count of the backward kernel's steps. It only ranks one plan against another.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/backward_work.h"
#include "gpu/plan/common.hpp"

namespace onchip::plan {

class BackwardLoad {
 public:
  BackwardLoad(const Attention& problem, int block_rows, int tile_keys = kBackwardKeys)
      : group_(problem.heads / problem.kv_heads), deterministic_(problem.deterministic) {
    const Lengths lengths = typical_lengths(problem);
    const auto blocks_from = [&](int key) {
      const Range keys{key, min(key + tile_keys, lengths.keys)};
      return double(ceil_div(problem.visibility.rows_of_any(keys, lengths).size(), block_rows));
    };
    const double first = blocks_from(0);
    const double middle = blocks_from(lengths.keys / 2);
    const double last = blocks_from(max(lengths.keys - tile_keys, 0));
    tiles = double(ceil_div(lengths.keys, tile_keys)) * max(problem.batch, 1) * problem.kv_heads;
    most_blocks = std::max({first, middle, last});
    mean_blocks_ = (first + 2 * middle + last) / 4;
  }

  // Splitting by heads leaves tiles of all sizes, which share out more evenly, so it goes first. But it leaves
  // a block too few steps for a deterministic tile's wait.
  [[nodiscard]] int head_splits(int splits) const { return deterministic_ ? 1 : std::gcd(splits, group_); }

  // Summed over all SMs.
  [[nodiscard]] double steps(int splits) const { return tiles * (mean_blocks_ * group_ + splits * kTileSteps); }

  // Until the last SM is done.
  [[nodiscard]] double span(int splits, int sms) const {
    const double longest =
        std::ceil(most_blocks * head_splits(splits) / splits) * group_ / head_splits(splits) + kTileSteps;
    const bool even = mean_blocks_ > 0.9 * most_blocks;
    const double waves = tiles * splits / sms;
    // Uneven tiles run longest first, and still the last SM ends a part of a tile after the mean.
    return std::max(longest, even ? std::ceil(waves) * longest : steps(splits) / sms * (1 + 0.25 / waves));
  }

  double tiles = 0;  // before any split
  double most_blocks = 0;

 private:
  static constexpr double kTileSteps = 1.5;  // to start and finish a tile

  int group_;
  bool deterministic_;
  double mean_blocks_ = 0;
};

}  // namespace onchip::plan
