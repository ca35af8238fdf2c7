// Chooses the tile, the packing of heads, the splits and the order of work for a forward pass.
#pragma once

#include <cstddef>

#include "core/problem.hpp"
#include "plan/machine.hpp"
#include "sm90/forward_config.h"
#include "sm90/forward_work.h"

namespace onchip::plan {

struct ForwardPlan {
  ForwardConfig config;
  ForwardWork work;
  int blocks = 0;  // 0: nothing to do

  // Offsets in the workspace. With splits, it holds each one's float32 output and LSE.
  size_t counter_at = 0;
  size_t outs_at = 0;
  size_t lses_at = 0;
  size_t workspace_bytes = 0;
};

ForwardPlan plan_forward(const Attention& problem, const Machine& machine);

}  // namespace onchip::plan
