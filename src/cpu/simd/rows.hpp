// Moves rows between the caller's tensors and float32 tiles.
#pragma once

#include "cpu/simd/elements.hpp"
#include "onchip/onchip.h"

namespace onchip::cpu::ONCHIP_CPU_ISA {

// The rows of one head often lie a page apart, where the processor's own prefetcher does not follow. The row may be
// past the tensor's end, which does a prefetch no harm.
template <typename Stored>
ONCHIP_INLINE void prefetch_later_row(const Stored* row, int64_t row_stride, int dim) {
  constexpr int kRowsAhead = 4;
  constexpr size_t kLineBytes = 64;
  const uintptr_t later = reinterpret_cast<uintptr_t>(row) + kRowsAhead * sizeof(Stored) * row_stride;
  for (size_t byte = 0; byte < dim * sizeof(Stored); byte += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(later + byte));
  }
}

template <typename Element>
void load_rows_of(const TensorRows& from, int rows, int dim, Matrix to) {
  const int64_t dim_stride = from.dim_stride;
  const int vector_end = dim_stride == 1 ? dim - dim % kLanes : 0;
  for (int row = 0; row < rows; ++row) {
    const auto* source = static_cast<const typename Element::Stored*>(from.data) + row * from.row_stride;
    float* target = to.row(row);
    prefetch_later_row(source, from.row_stride, vector_end);
    const bool is_scaled = sizeof(*source) == 1 && from.scales != nullptr;
    const float scale = is_scaled ? from.scales[row * from.scale_stride] : 1;
    for (int at = 0; at < vector_end; at += kLanes) {
      const Floats values = Element::load_vector(source + at);
      store(is_scaled ? values * scale : values, target + at);
    }
    if (vector_end == dim) continue;
    store(0.0F, target + round_up(dim, kLanes) - kLanes);
    for (int at = vector_end; at < dim; ++at) {
      const float value = Element::widen(source[at * dim_stride]);
      target[at] = is_scaled ? value * scale : value;
    }
  }
}

inline void load_rows(const TensorRows& from, int rows, int dim, Matrix to) {
  if (from.dtype == ONCHIP_BFLOAT16) return load_rows_of<BFloat16>(from, rows, dim, to);
  if (from.dtype == ONCHIP_FLOAT16) return load_rows_of<Float16>(from, rows, dim, to);
  if (from.dtype == ONCHIP_FLOAT8_E4M3) return load_rows_of<E4M3>(from, rows, dim, to);
  if (from.dtype == ONCHIP_INT8) return load_rows_of<Int8>(from, rows, dim, to);
  load_rows_of<Float32>(from, rows, dim, to);
}

template <typename Element>
void store_row_of(const float* from, float factor, int dim, const TensorRows& to) {
  auto* target = static_cast<typename Element::Stored*>(to.data);
  const int64_t dim_stride = to.dim_stride;
  const int vector_end = dim_stride == 1 ? dim - dim % kLanes : 0;
  prefetch_later_row(target, to.row_stride, vector_end);
  for (int at = 0; at < vector_end; at += kLanes) Element::store_vector(load(from + at) * factor, target + at);
  for (int at = vector_end; at < dim; ++at) target[at * dim_stride] = Element::narrow(from[at] * factor);
}

inline void store_row(const float* from, float factor, int dim, const TensorRows& to, bool accumulate) {
  if (to.dtype == ONCHIP_BFLOAT16) return store_row_of<BFloat16>(from, factor, dim, to);
  if (to.dtype == ONCHIP_FLOAT16) return store_row_of<Float16>(from, factor, dim, to);
  if (to.dtype == ONCHIP_FLOAT8_E4M3) return store_row_of<E4M3>(from, factor, dim, to);
  if (to.dtype == ONCHIP_INT8) return store_row_of<Int8>(from, factor, dim, to);
  if (!accumulate) return store_row_of<Float32>(from, factor, dim, to);
  auto* target = static_cast<float*>(to.data);
  for (int at = 0; at < dim; ++at) target[at * to.dim_stride] += from[at] * factor;
}

template <int kFirstLane>
ONCHIP_INLINE Floats interleave(Floats even, Floats odd) {
  return Floats([&](auto lane) -> float { return (lane % 2 == 0 ? even : odd)[kFirstLane + lane / 2]; });
}

// Each round rotates the bits of an element's index (row, lane) by one, so log2(kLanes) rounds swap the two.
ONCHIP_INLINE void transpose_square(Floats (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int span = 1; span < kLanes; span *= 2) {
    Floats shuffled[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      shuffled[2 * row] = interleave<0>(square[row], square[row + kLanes / 2]);
      shuffled[2 * row + 1] = interleave<kLanes / 2>(square[row], square[row + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[row] = shuffled[row];
  }
}

inline void transpose(Matrix from, int rows, int dim, float* to) {
  for (int first = 0; first < rows; first += kLanes) {
    for (int at = 0; at < dim; at += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) square[row] = load(from.row(min(first + row, rows - 1)) + at);
      transpose_square(square);
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) store(square[row], to + (at + row) * kPanelRows + first);
    }
  }
}

inline void row_norms(Matrix matrix, int rows, int dim, float* norms) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (int first = 0; first < rows; first += kLanes) {
    Floats squares[kLanes] = {};
    for (int at = 0; at < dim; at += kLanes) {
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) {
        const Floats values = load(matrix.row(min(first + row, rows - 1)) + at);
        squares[row] += values * values;
      }
    }
    transpose_square(squares);
    Floats sums = 0.0F;
    for (const Floats& part : squares) sums += part;
    store(if_less(sums, kLargest, sqrt(sums), kLargest), norms + first);
  }
}

inline bool all_finite(Matrix matrix, int rows, int dim) {
  Floats zeros = 0.0F;
  for (int row = 0; row < rows; ++row) {
    Floats row_zeros = 0.0F;
    for (int at = 0; at < dim; at += kLanes) row_zeros += load(matrix.row(row) + at) * 0.0F;
    zeros += row_zeros;
  }
  return reduce(zeros) == 0;
}

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
