// All launches of one forward call, and their workspace.
#pragma once

#include <optional>

#include "gpu/plan/forward_plan.hpp"

namespace onchip::plan {

struct ForwardLaunch {
  int first_query = 0;
  Attention problem;  // of those queries alone
  ForwardPlan plan;
};

// Without a mask all tiles take as long, so a last wave that is far from full idles most of the GPU for a whole tile.
// Its queries then get a launch of their own, which can use split-KV.
struct ForwardCall {
  ForwardLaunch body;
  std::optional<ForwardLaunch> tail;
  // Of the operands that the call quantises ahead of its kernel.
  size_t keys_at = 0, values_at = 0;
  size_t workspace_bytes = 0;
};

ForwardCall plan_forward_call(const Attention& problem, const Machine& machine);

// The view from a token on.
View from_token(View view, int token);

}  // namespace onchip::plan
