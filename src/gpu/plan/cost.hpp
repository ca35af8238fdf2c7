// What a call costs: its FLOPs and bytes, and the time and waste of the plan that it would get.
#pragma once

#include "core/problem.hpp"
#include "gpu/arch.hpp"

namespace onchip::plan {

// A Hopper GPU as its datasheet gives it.
struct RatedMachine {
  Machine machine;      // the part that the call may take
  double sm_flops = 0;  // a second, in dense BF16
  double bytes_per_second = 0;
};

// The problem has queries and keys, and no packed batch, mask or bias.
onchip_explanation explain(const Attention& problem, const RatedMachine& gpu);
onchip_explanation explain(const Backward& problem, const RatedMachine& gpu);
onchip_explanation explain(const Paged& problem, const RatedMachine& gpu);

}  // namespace onchip::plan
