// The config and argument of Hopper's kernel for the gradient of a bias, or of a captured tensor.
#pragma once

#include "common/bias_gradient_work.h"
#include "common/score_mod.h"
#include "sm90/common/mask_params.h"

namespace onchip {

static_assert(kBiasGradientRows == 2 * kWarpgroupRows);
inline constexpr int kBiasGradientThreads = 3 * kWarpgroupThreads;

struct BiasGradientConfig {
  static constexpr KernelId kKernel{"bias_gradient", "sm90/backward/bias_gradient.cuh"};

  int dtype = kBFloat16;
  ScoreKind score;
  function::LearnedLoad load = {};  // if present, its tensor takes the place of the bias

  bool operator==(const BiasGradientConfig&) const = default;

  static ONCHIP_CONSTEXPR int shared_bytes() { return 209 * 1024; }
};

struct BiasGradientParams {
  TensorMap q, k, v, d_out;
  MaskParams masks;
  BiasGradientWork work;
  CapturedSums captured;
  Sequences sequences;
  int heads = 0;
  Visibility visibility;
  Divisor group_heads;
  int slabs = 0;  // of Q and K
  int v_slabs = 0;
  View delta, result;
  const RowSoftmax* softmaxes = nullptr;  // laid out like delta
  i64 part_stride = 0;
  bool aligned = false;  // the result has whole, dense rows that start and end on 8 elements
  bool accumulate = false;
  ScoreParams score;
  DropoutParams dropout;
};

}  // namespace onchip
