#pragma once

#include "core/problem.hpp"
#include "gpu/jit/kernel_table.hpp"

namespace onchip::cuda {

// The kernels that quantize() needs for such inputs, at any length.
KernelFamily quantize_family(const Attention& inputs);

}  // namespace onchip::cuda
