// The kernels that each kind of call may come to need, at any batch size, length and head count. A family is compiled
// together, so that a new length never waits for the compiler.
#pragma once

#include "core/problem.hpp"
#include "gpu/jit/kernel_table.hpp"

namespace onchip::cuda {

KernelFamily forward_family(const Attention& problem, const Arch& arch, KeySource source = {});
KernelFamily backward_family(const Backward& problem, const Arch& arch);
KernelFamily paged_family(const Paged& problem, const Arch& arch);
KernelFamily quantize_family(const Attention& inputs, const Arch& arch);

// An append needs only this. `dtype` is that of the new tokens.
AppendConfig append_config(int dtype, int cache_dtype, const TokenFormat& format);

}  // namespace onchip::cuda
