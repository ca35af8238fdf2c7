// The forward kernel's argument.
#pragma once

#include "common/score.h"
#include "common/tensor_map.h"
#include "sm90/forward_work.h"

namespace onchip {

struct ForwardParams {
  TensorMap q, k, v;
  ForwardWork work;
  Tickets tickets;
  View out, lse, sinks;
  i64 out_split_stride = 0;  // each split writes a result of its own
  i64 lse_split_stride = 0;
  ScoreParams score;
  DropoutParams dropout;
};

}  // namespace onchip
