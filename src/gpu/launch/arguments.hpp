// Pieces of kernel arguments that several launchers build alike.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/function/values.h"
#include "common/work_order.h"
#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "gpu/backend.hpp"
#include "gpu/runtime.hpp"
#include "sm90/common/tensor_map.h"

namespace onchip::cuda {

// Where a call runs.
struct Queue {
  Machine machine;
  void* stream = nullptr;
  void* workspace = nullptr;
};

// The part of its GPU that the call may use.
Machine machine_of(const Attention& problem);

// Kernels index the batch side by a sequence's origin (see Sequence), which in a packed batch is its first token.
View by_origin(View view, const Attention& problem);

struct Extent {
  int tokens, heads, dim;
};

struct Box {
  int tokens, heads;
};

// A TMA map whose box is one slab (64 columns) of a tile. `origins` is the length of the batch side.
TensorMap slab_map(const View& view, int origins, Extent extent, Box box);
TensorMap slab_map(const View& view, const Attention& problem, Extent extent, Box box);

// The map of K or V. It starts at the first key that any row sees (see key_corner), so earlier ones read as zeros.
TensorMap key_map(const View& view, int dim, const Attention& problem, int block_keys);

// The map of a paged cache, whose box is a run of keys.
TensorMap page_map(const Paged& paged, const View& cache, int dim, int run);

template <typename T>
T* in_workspace(const Queue& queue, size_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(queue.workspace) + offset);
}

// A contiguous [batch, tokens, heads, dim] tensor.
View dense_view(void* data, int dtype, Extent extent);
View dense_floats(const Queue& queue, size_t offset, Extent extent);

// For a kernel whose argument is WithFunctions<Params>. `values` is empty if it runs none.
template <typename Params>
void launch(const Kernel& kernel, int blocks, int threads, const Params& params, std::span<const std::byte> values,
            void* stream) {
  static_assert(alignof(Params) >= alignof(function::Tensor));
  if (values.empty()) return launch(kernel, blocks, threads, &params, stream);
  std::vector<std::byte> argument(sizeof params + round_up(values.size(), alignof(Params)));
  std::memcpy(argument.data(), &params, sizeof params);
  std::ranges::copy(values, argument.begin() + sizeof params);
  launch(kernel, blocks, threads, argument.data(), stream);
}

Tickets new_tickets(const Queue& queue, size_t offset);

}  // namespace onchip::cuda
