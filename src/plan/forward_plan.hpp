// Chooses the tile, the packing of heads, the splits and the order of work for a forward pass.
#pragma once

#include <array>
#include <cstddef>

#include "core/problem.hpp"
#include "plan/common.hpp"
#include "plan/mask_plan.hpp"
#include "sm90/forward_config.h"
#include "sm90/forward_work.h"

namespace onchip::plan {

struct ForwardCut {
  ForwardConfig config;
  int packed_heads = 1;
  int splits = 1;
};

struct ForwardPlan {
  ForwardConfig config;
  ForwardWork work;
  int blocks = 0;  // 0: nothing to do

  // Offsets in the workspace. With splits, it holds each one's float32 output and LSE.
  size_t counter_at = 0;
  size_t outs_at = 0;
  size_t lses_at = 0;
  size_t lse_rests_at = 0;               // under a bias
  std::array<size_t, 3> quantized_at{};  // Q, K and V, if the call quantises them
  MaskSpace masks{};
  size_t workspace_bytes = 0;
};

ForwardPlan plan_forward(const Attention& problem, const Machine& machine);

// Its two steps, for calls whose lengths only the device knows. The cut can come from a stand-in with likely lengths.
ForwardCut choose_cut(const Attention& problem, KeySource source, const Machine& machine);
ForwardPlan lay_out(const Attention& problem, const Sequences& sequences, const ForwardCut& cut, const Machine& machine,
                    Arena& arena);

}  // namespace onchip::plan
