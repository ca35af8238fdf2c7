// The backward kernel's argument.
#pragma once

#include "common/backward_work.h"
#include "common/key_centres.h"
#include "common/score_mod.h"
#include "sm90/common/mask_params.h"

namespace onchip {

struct BackwardParams {
  TensorMap q, k, v, d_out;
  BackwardWork work;
  Tickets tickets;
  QuerySums d_q;
  KeyCentres centres;
  View delta;
  const RowSoftmax* softmaxes = nullptr;  // laid out like delta
  View d_k, d_v;
  i64 d_k_split_stride = 0;  // each split writes a part of its own
  i64 d_v_split_stride = 0;
  // The previous kernel computes deltas or dV, and started this one only when all else was ready.
  bool runs_beside_previous = false;
  bool accumulate = false;
  bool deterministic = false;
  float scale = 1;
  float inverse_gain = 1;
  ScoreParams score;
  DropoutParams dropout;
  MaskParams masks;
};

}  // namespace onchip
