// Addresses in the caller's tensors.
#pragma once

#include <array>
#include <limits>

#include "core/problem.hpp"
#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

using RowValues = std::array<float, ONCHIP_MAX_HEAD_DIM>;
inline constexpr RowValues kZeroRow = {};

struct RowIndex {
  int batch = 0;
  int token = 0;
  int head = 0;
};

inline int64_t offset_of(const View& view, RowIndex index) {
  return index.batch * view.batch_stride + index.token * view.token_stride + index.head * view.head_stride;
}

// That row, and those of the following tokens.
inline TensorRows rows_at(const View& view, RowIndex index) {
  return {static_cast<char*>(view.data) + offset_of(view, index) * element_bytes(view.dtype), view.dtype,
          view.token_stride, view.dim_stride};
}

inline float& float_at(const View& view, RowIndex index) {
  return static_cast<float*>(view.data)[offset_of(view, index)];
}

}  // namespace onchip::cpu
