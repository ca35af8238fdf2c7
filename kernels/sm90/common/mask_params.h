// How the attention kernels reach a mask and a bias.
#pragma once

#include "common/block_lists.h"
#include "common/mask_layout.h"
#include "sm90/common/shape.h"
#include "sm90/common/tensor_map.h"

namespace onchip {

// A TMA box must start on 16 bytes. So the rows of a bias end on 16 bytes, and its blocks a multiple of 8 keys before
// that.
inline constexpr int kBiasAlignment = 8;

struct BiasColumns {
  int first = 0;  // of key 0
  int step = 0;

  // Rounding moves only the blocks that lie wholly before the first key.
  [[nodiscard]] ONCHIP_CONSTEXPR int of(int key) const { return (first + key * step) & -kBiasAlignment; }
};

struct MaskParams {
  TensorMap bias{};
  BiasColumns bias_columns;
  PreparedMask mask;
  BlockLists lists;
  SpoiltKeys spoilt;
};

}  // namespace onchip
