// Hides the preprocess and the postprocess beside the backward kernel.
//
// Both are bound by HBM when they have the whole GPU, and need only a third of its SMs for that. So a few spare SMs
// first compute deltas ahead of the backward kernel, and then round dQ behind it.
#pragma once

#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "gpu/plan/backward_tiles.hpp"

namespace onchip::plan {

struct Overlap {
  int spare_sms = 0;
  double lead = 1;  // the share of the deltas that all SMs compute first
};

// Neighbouring heads that the preprocess and the postprocess take together, so that HBM sees long runs.
int band_heads(const Attention& problem);

Overlap choose_overlap(const Attention& problem, const BackwardPasses& passes, const BackwardWork& work,
                       const Machine& machine);

}  // namespace onchip::plan
