// Absorbed MLA, to which the forward and the paged call hand over.
#pragma once

#include "gpu/backend.hpp"
#include "gpu/jit/kernel_table.hpp"
#include "gpu/launch/arguments.hpp"
#include "gpu/plan/mla_plan.hpp"

namespace onchip::cuda::mla {

size_t workspace_bytes(const Attention& problem);
size_t workspace_bytes(const Paged& problem);
void run(const Attention& problem, const Allocate& allocate, void* stream);
void run(const Paged& problem, const Allocate& allocate, void* stream);
KernelFamily family(const Attention& problem);
KernelFamily family(const Paged& problem);

// Launches the kernel and its combine kernel, which belong to `family`. It needs a DeviceScope.
void launch_plan(const Paged& paged, const plan::MlaPlan& plan, const Queue& queue, bool follows_forward,
                 const std::function<KernelFamily()>& family);

}  // namespace onchip::cuda::mla
