#include "gpu/launch/arguments.hpp"

#include <atomic>
#include <random>

#include "common/tile_shape.h"
#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_call.hpp"
#include "gpu/runtime.hpp"

namespace onchip::cuda {

Machine machine_of(const Attention& problem) {
  if (problem.qk_type == kE4M3) require_hopper(problem.device, "FP8 attention");
  return supported_device(problem.device).machine.limited_to(problem.max_multiprocessors);
}

View by_origin(View view, const Attention& problem) {
  if (problem.packed()) view.batch_stride = view.token_stride;
  return view;
}

TensorMap slab_map(const View& view, int origins, Extent extent, Box box) {
  const auto side = [](int length) { return static_cast<uint64_t>(max(length, 1)); };
  const auto bytes = [&](int64_t stride) { return static_cast<uint64_t>(stride * element_bytes(view.dtype)); };
  TensorMap map;
  encode_tensor_map(&map,
                    {.data = view.data,
                     .dtype = view.dtype,
                     .sizes = {side(extent.dim), side(extent.heads), side(extent.tokens), side(origins)},
                     .stride_bytes = {bytes(view.head_stride), bytes(view.token_stride), bytes(view.batch_stride)},
                     .box = {kSlabColumns, static_cast<uint32_t>(box.heads), static_cast<uint32_t>(box.tokens), 1}});
  return map;
}

TensorMap slab_map(const View& view, const Attention& problem, Extent extent, Box box) {
  return slab_map(by_origin(view, problem), problem.packed() ? extent.tokens : problem.batch, extent, box);
}

TensorMap key_map(const View& view, int dim, const Attention& problem, int block_keys) {
  const int unseen = plan::sequences_of(problem).unseen_keys;
  // Without keys every block lies out of bounds, but a map still needs an address.
  const View& from = problem.kv_tokens > 0 ? view : problem.q;
  return slab_map(plan::from_token(from, unseen), problem, {problem.kv_tokens - unseen, problem.kv_heads, dim},
                  {block_keys, 1});
}

// A cache without pages is never read, but a map still needs an address.
TensorMap page_map(const Paged& paged, const View& cache, int dim, int run) {
  return slab_map(paged.pages.count > 0 ? cache : paged.attention.q, paged.pages.count,
                  {paged.pages.size.value(), paged.attention.kv_heads, dim}, {run, 1});
}

View dense_view(void* data, int dtype, Extent extent) {
  const i64 token = i64{extent.heads} * extent.dim;
  return {data, dtype, token * extent.tokens, token, extent.dim, 1};
}

View dense_floats(const Queue& queue, size_t offset, Extent extent) {
  return dense_view(in_workspace<float>(queue, offset), kFloat32, extent);
}

Tickets new_tickets(const Queue& queue, size_t offset) {
  static std::atomic<u64> stamps = [] {
    std::random_device entropy;
    return u64{entropy()} << 32 | entropy();
  }();
  return {in_workspace<Tickets::Counter>(queue, offset), ++stamps};
}

}  // namespace onchip::cuda
