// The merge kernel, as the forward pass uses it to join its splits.
#pragma once

#include "cuda/kernel_table.hpp"
#include "sm90/merge_params.h"

namespace onchip::cuda {

// The kernels behind the public merge.
KernelFamily merge_family();

// Needs a DeviceScope.
void launch_merge(int device, const MergeConfig& config, const MergeParams& params, void* stream);

}  // namespace onchip::cuda
