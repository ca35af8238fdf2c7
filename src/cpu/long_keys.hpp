// Fits the phase of a block of V to its long keys, by common/quantize_recipe.h.
#pragma once

#include <span>

#include "common/quantized.h"
#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

// The keys of a block that exist, or their values.
struct BlockRows {
  Matrix rows;
  int missing = 0;  // keys of the block before the first row
  int dim = 0;

  [[nodiscard]] const float* of_key(int key) const { return rows.row(key - missing); }
};

// Of keys less their centres.
void find_long_keys(const BlockRows& keys, bool begins_sequence, std::span<LongKey> found);

// Of finite values less their centres. `gain` is that of phase 0.
int best_value_phase(const BlockRows& values, std::span<const LongKey> long_keys, float gain, const TileOps& ops);

}  // namespace onchip::cpu
