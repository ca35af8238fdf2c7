// The steps of a forward launch, which paged attention shares.
#pragma once

#include "gpu/jit/kernel_table.hpp"
#include "gpu/launch/arguments.hpp"
#include "gpu/plan/forward_plan.hpp"
#include "sm90/forward/params.h"

namespace onchip::cuda {

KernelFamily forward_family(const Attention& problem, const Arch& arch, KeySource source = {});

// All but where Q, K and V come from.
ForwardParams forward_params(const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue);

TensorMap query_map(const View& view, int dim, const Attention& problem, const ForwardWork& work);

// With the merge that follows it, if it is split.
void launch_forward(const Kernel& kernel, ForwardParams& params, const Attention& problem,
                    const plan::ForwardPlan& plan, const Queue& queue);

}  // namespace onchip::cuda
