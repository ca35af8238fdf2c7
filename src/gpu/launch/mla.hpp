// Absorbed MLA, to which the forward and the paged call hand over.
#pragma once

#include "gpu/backend.hpp"
#include "gpu/jit/kernel_table.hpp"

namespace onchip::cuda::mla {

size_t workspace_bytes(const Attention& problem);
size_t workspace_bytes(const Paged& problem);
void run(const Attention& problem, const Allocate& allocate, void* stream);
void run(const Paged& problem, const Allocate& allocate, void* stream);
KernelFamily family(const Attention& problem);
KernelFamily family(const Paged& problem);

}  // namespace onchip::cuda::mla
