// Pieces of kernel arguments that several launchers build alike.
#pragma once

#include "common/work_order.h"
#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "gpu/backend.hpp"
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

// The view as kernels address it: see Sequence.
View by_origin(View view, const Attention& problem);

struct Extent {
  int tokens, heads, dim;
};

struct Box {
  int tokens, heads;
};

// A map whose boxes are one slab of a tile.
TensorMap slab_map(const View& view, int origins, Extent extent, Box box);
TensorMap slab_map(const View& view, const Attention& problem, Extent extent, Box box);

// Of K or V, from the first key that a row sees on: see key_corner.
TensorMap key_map(const View& view, int dim, const Attention& problem, int block_keys);

template <typename T>
T* in_workspace(const Queue& queue, size_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(queue.workspace) + offset);
}

// A tensor without gaps, in the order of its sides.
View dense_view(void* data, int dtype, Extent extent);
View dense_floats(const Queue& queue, size_t offset, Extent extent);

Tickets new_tickets(const Queue& queue, size_t offset);

}  // namespace onchip::cuda
