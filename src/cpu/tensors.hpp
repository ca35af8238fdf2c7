// Addresses in the caller's tensors.
#pragma once

#include <array>

#include "core/problem.hpp"
#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

using RowValues = std::array<float, ONCHIP_MAX_HEAD_DIM>;
inline constexpr RowValues kZeroRow = {};

inline int64_t offset_of(const View& view, RowIndex index) { return view.offset(index.batch, index.token, index.head); }

// That row, and those of the following tokens, from one of their columns on.
inline TensorRows rows_at(const View& view, RowIndex index, int column = 0) {
  const int64_t offset = offset_of(view, index) + column * view.dim_stride;
  return {view.as<char>() + offset * element_bytes(view.dtype), view.dtype, view.token_stride, view.dim_stride};
}

inline float& float_at(const View& view, RowIndex index) { return view.as<float>()[offset_of(view, index)]; }

// In a paged cache, whose lengths and page numbers have been checked.
inline RowIndex cache_index(const Pages& pages, int sequence, int key, int kv_head) {
  return {pages.entry(sequence, pages.size.floor(key)), pages.size.remainder(key), kv_head};
}

}  // namespace onchip::cpu
