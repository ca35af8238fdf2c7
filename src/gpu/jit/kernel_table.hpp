// Remembers the loaded kernels, so that a call finds its own without building any source text.
#pragma once

#include <functional>
#include <vector>

#include "gpu/jit/sources.hpp"
#include "gpu/runtime.hpp"

namespace onchip::cuda {

using KernelFamily = std::vector<KernelConfig>;

// Finds a kernel, or loads it. `family` lists it and the others that such calls may come to need, which are then
// compiled in parallel with it.
Kernel kernel_for(int device, const KernelConfig& config, const std::function<KernelFamily()>& family = {});

void precompile_family(const KernelFamily& family, const Arch& arch);

}  // namespace onchip::cuda
