// The shapes that tensors must have, and which side of a View each of their sides becomes.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/error.hpp"
#include "core/problem.hpp"

namespace onchip::api {

using Side = i64 View::*;
inline constexpr Side kBatch = &View::batch_stride;
inline constexpr Side kToken = &View::token_stride;
inline constexpr Side kHead = &View::head_stride;
inline constexpr Side kDim = &View::dim_stride;

struct Shape {
  int rank;
  std::array<int64_t, ONCHIP_MAX_RANK> sizes;
  std::array<Side, ONCHIP_MAX_RANK> sides;
  const char* reason;  // where the sizes come from, for a message
};

// The sizes of a [batch, seq, heads, dim] tensor, or of a packed [tokens, heads, dim] one with a batch of 1.
struct Rows {
  bool packed;
  int batch;
  int tokens;
  int heads;
  int dim;

  [[nodiscard]] Shape shape(const char* reason) const {
    if (packed) return {3, {tokens, heads, dim}, {kToken, kHead, kDim}, reason};
    return {4, {batch, tokens, heads, dim}, {kBatch, kToken, kHead, kDim}, reason};
  }

  [[nodiscard]] Shape token_shape(const char* reason) const {
    if (packed) return {1, {tokens}, {kToken}, reason};
    return {2, {batch, tokens}, {kBatch, kToken}, reason};
  }

  [[nodiscard]] Shape lse_shape() const {
    if (packed) return {2, {heads, tokens}, {kHead, kToken}, "[heads, tokens]"};
    return {3, {batch, heads, tokens}, {kBatch, kHead, kToken}, "[batch, heads, q_len]"};
  }
};

inline Shape head_shape(int heads) { return {1, {heads}, {kHead}, "one value a query head"}; }

inline Shape offsets_shape(int sequences) { return {1, {sequences + 1}, {kBatch}, "the shape of cu_seqlens_q"}; }

inline Shape scores_shape(int batch, int heads, int queries, int keys) {
  return {4,
          {batch, heads, queries, keys},
          {kBatch, kHead, kToken, kDim},
          "[batch, heads, q_len, kv_len], where any side may be 1"};
}

// Valid once the rank has been checked.
inline std::span<const int64_t> sizes_of(const onchip_tensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.rank)};
}

inline std::span<const int64_t> strides_of(const onchip_tensor& tensor) {
  return {tensor.strides, static_cast<size_t>(tensor.rank)};
}

inline bool is_given(const onchip_tensor& tensor) {
  return tensor.dtype != 0 || tensor.rank != 0 || tensor.data != nullptr;
}

inline bool is_empty(const onchip_tensor& tensor) {
  bool empty = false;
  for (const int64_t size : sizes_of(tensor)) empty |= size == 0;
  return empty;
}

// `shape`, with 1 wherever the tensor has it.
inline Shape broadcast(Shape shape, const onchip_tensor& tensor) {
  for (int side = 0; tensor.rank == shape.rank && side < shape.rank; ++side) {
    if (tensor.shape[side] == 1) shape.sizes[side] = 1;
  }
  return shape;
}

// Whether two tensors that come together or not at all are given.
bool check_pair(const char* first_name, const onchip_tensor& first, const char* second_name,
                const onchip_tensor& second);

void check_rank(Name name, const onchip_tensor& tensor, int rank, const char* sides);
int check_side(Name name, const onchip_tensor& tensor, int side, const char* meaning, int least, int most = kMaxTokens);

// Checks the rank, and each side against the library's limits. `offsets` names what makes the call a packed one.
Rows check_rows(Name name, const onchip_tensor& tensor, bool packed,
                const char* offsets = "cu_seqlens_q and cu_seqlens_k");

// The number of sequences that a cu_seqlens describes.
int check_sequence_count(Name name, const onchip_tensor& offsets);

void check_shape(Name name, const onchip_tensor& tensor, const Shape& shape);

}  // namespace onchip::api
