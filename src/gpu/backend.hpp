// The GPU backend. Each function only queues work, and accepts empty problems.
#pragma once

#include <cstddef>
#include <functional>

#include "core/problem.hpp"
#include "gpu/arch.hpp"

namespace onchip::cuda {

// Gives a call its workspace, or throws. It is called once, when the plan is made and before anything is queued.
using Allocate = std::function<void*(size_t bytes)>;

size_t workspace_bytes(const Attention& problem);
void forward(const Attention& problem, const Allocate& allocate, void* stream);
void precompile(const Attention& problem, const Arch& arch);

size_t workspace_bytes(const Backward& problem);
void backward(const Backward& problem, const Allocate& allocate, void* stream);
void precompile(const Backward& problem, const Arch& arch);

size_t workspace_bytes(const Paged& problem);
void paged(const Paged& problem, const Allocate& allocate, void* stream);
void precompile(const Paged& problem, const Arch& arch);

void quantize(const Quantize& problem, void* stream);
void prepare_mask(const PrepareMask& problem, void* stream);
void classify_tiles(const Classify& problem, void* stream);
void append(const Append& problem, void* stream);
void merge(const Merge& problem, void* stream);

}  // namespace onchip::cuda
