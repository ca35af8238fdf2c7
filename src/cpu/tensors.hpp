// Addresses in the caller's tensors.
#pragma once

#include <array>

#include "core/problem.hpp"
#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

using RowValues = std::array<float, ONCHIP_MAX_HEAD_DIM>;
inline constexpr RowValues kZeroRow = {};

inline int64_t offset_of(const View& view, RowIndex index) {
  return index.batch * view.batch_stride + index.token * view.token_stride + index.head * view.head_stride;
}

// That row, and those of the following tokens, from one of their columns on.
inline TensorRows rows_at(const View& view, RowIndex index, int column = 0) {
  const int64_t offset = offset_of(view, index) + column * view.dim_stride;
  return {view.as<char>() + offset * element_bytes(view.dtype), view.dtype, view.token_stride, view.dim_stride};
}

inline float& float_at(const View& view, RowIndex index) {
  return static_cast<float*>(view.data)[offset_of(view, index)];
}

}  // namespace onchip::cpu
