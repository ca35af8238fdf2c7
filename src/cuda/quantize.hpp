#pragma once

#include "core/problem.hpp"
#include "cuda/kernel_table.hpp"

namespace onchip::cuda {

// The kernels that quantize() needs for such inputs, at any length.
KernelFamily quantize_family(const Attention& inputs);

}  // namespace onchip::cuda
