#pragma once

#include "core/problem.hpp"
#include "gpu/jit/kernel_table.hpp"

namespace onchip::cuda {

// The kernels that such calls may come to need, at any lengths and head counts.
KernelFamily paged_family(const Paged& problem, const Arch& arch);

}  // namespace onchip::cuda
