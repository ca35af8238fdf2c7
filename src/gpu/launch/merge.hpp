// The merge kernel, as the forward pass uses it to join its splits.
#pragma once

#include "gpu/jit/kernel_table.hpp"
#include "portable/combine/params.h"

namespace onchip::cuda {

// The kernels behind the public merge.
KernelFamily merge_family();

// Needs a DeviceScope.
void launch_combine(int device, const CombineConfig& config, const CombineParams& params, void* stream);

}  // namespace onchip::cuda
