// How the mma.sync kernels reach a mask and a bias.
#pragma once

#include "common/block_lists.h"
#include "common/mask_layout.h"

namespace onchip::sm80 {

inline constexpr int kSchedulerBytes = 768;

struct MaskParams {
  AlignedBias bias;
  PreparedMask mask;
  BlockLists lists;
  SpoiltKeys spoilt;
};

}  // namespace onchip::sm80
