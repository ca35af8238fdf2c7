// How the attention kernels reach a mask and a bias.
#pragma once

#include "common/block_lists.h"
#include "common/mask_layout.h"
#include "sm90/common/shape.h"
#include "sm90/common/tensor_map.h"

namespace onchip {

struct MaskParams {
  TensorMap bias{};
  BiasColumns bias_columns;
  PreparedMask mask;
  BlockLists lists;
  SpoiltKeys spoilt;
};

}  // namespace onchip
