// The steps of a forward launch, which other calls share.
#pragma once

#include "gpu/launch/arguments.hpp"
#include "gpu/launch/families.hpp"
#include "gpu/plan/forward_plan.hpp"
#include "sm90/forward/params.h"

namespace onchip::cuda {

// Fills all but the fields that say where Q, K and V come from.
ForwardParams forward_params(const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue);

TensorMap query_map(const View& view, int dim, const Attention& problem, const ForwardWork& work);

// Under split-KV, this also launches the combine kernel.
void launch_forward(const Kernel& kernel, ForwardParams& params, const Attention& problem,
                    const plan::ForwardPlan& plan, const Queue& queue);

// The public merge uses this too. It needs a DeviceScope.
void launch_combine(int device, const CombineConfig& config, const CombineParams& params, void* stream);

}  // namespace onchip::cuda
