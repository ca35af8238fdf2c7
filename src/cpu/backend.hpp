// The CPU backend. Each function returns when its result is written, and accepts empty problems.
#pragma once

#include "core/problem.hpp"

namespace onchip::cpu {

void forward(const Attention& problem);
void backward(const Backward& problem);
void merge(const Merge& problem);
void quantize(const Quantize& problem);
void prepare_mask(const PrepareMask& problem);
void paged(const Paged& problem);
void append(const Append& problem);

// The instruction set that was chosen for this processor.
const char* instruction_set();
int thread_count();

}  // namespace onchip::cpu
