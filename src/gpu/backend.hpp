// The Hopper backend. Each function only queues work, and accepts empty problems.
#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace onchip::cuda {

struct Queue {
  void* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

size_t workspace_bytes(const Attention& problem);
void forward(const Attention& problem, const Queue& queue);
void precompile(const Attention& problem);

size_t workspace_bytes(const Backward& problem);
void backward(const Backward& problem, const Queue& queue);
void precompile(const Backward& problem);

void quantize(const Quantize& problem, void* stream);
void prepare_mask(const PrepareMask& problem, void* stream);

size_t workspace_bytes(const Paged& problem);
void paged(const Paged& problem, const Queue& queue);
void precompile(const Paged& problem);

void append(const Append& problem, void* stream);

void merge(const Merge& problem, void* stream);

}  // namespace onchip::cuda
