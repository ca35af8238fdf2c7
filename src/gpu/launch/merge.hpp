// The merge kernel, as the forward pass uses it to join its splits.
#pragma once

#include "gpu/jit/kernel_table.hpp"
#include "portable/combine/params.h"

namespace onchip::cuda {

// The kernels behind the public merge.
KernelFamily merge_family();

// Needs a DeviceScope.
// With `stacked`, the parts are the float32 splits of a forward pass. A lane moves `width` elements at once.
Specialised merge_kernel(bool stacked, int width);

void launch_merge(int device, const Specialised& config, const MergeParams& params, void* stream);

}  // namespace onchip::cuda
