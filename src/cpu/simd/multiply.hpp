// Matrix products, in blocks whose sums stay in registers.
#pragma once

#include "cpu/simd/vector.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

// Three quarters of the vector registers hold sums, and the rest hold operands.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kSumRegisters = 24;
inline constexpr int kMaxStripVectors = 4;
#else
inline constexpr int kSumRegisters = 12;
inline constexpr int kMaxStripVectors = 3;
#endif

// Each row of a block takes a general register for its address.
inline constexpr int kMaxBlockRows = 8;

template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_block(const Product& product, int first_row, int first_column) {
  const int64_t row_stride = product.left_row_stride;
  const float* left = product.left + first_row * row_stride;
  const float* right = product.right.data + first_column;
  Floats sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) sums[at / kVectors][at % kVectors] = 0.0F;

  for (int remaining = product.depth; remaining > 0; --remaining) {
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) columns[vector] = load(right + vector * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats weight = left[row * row_stride];
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] += weight * columns[vector];
    }
    left += product.left_depth_stride;
    right += product.right.stride;
  }

  const Matrix result = {product.result.row(first_row) + first_column, product.result.stride};
  const float* old_weights = product.old_weights;
  const Floats factor = product.factor;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    float* target = result.row(row);
    if (old_weights == nullptr) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) store(sums[row][vector] * factor, target + vector * kLanes);
    } else {
      const Floats old_weight = old_weights[first_row + row];
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        store(load(target + vector * kLanes) * old_weight + sums[row][vector], target + vector * kLanes);
      }
    }
  }
}

// A strip of the right operand stays in L1 while all rows of the left one pass it.
template <int kVectors, int kRows = min(kSumRegisters / kVectors, kMaxBlockRows)>
void multiply_strip(const Product& product, int first_column, int row = 0) {
  for (; row + kRows <= product.rows; row += kRows) multiply_block<kRows, kVectors>(product, row, first_column);
  if constexpr (kRows > 1) multiply_strip<kVectors, std::bit_floor(kRows - 1U)>(product, first_column, row);
}

template <int kVectors = kMaxStripVectors>
void multiply_strip_of(int vectors, const Product& product, int first_column) {
  if (vectors == kVectors) return multiply_strip<kVectors>(product, first_column);
  if constexpr (kVectors > 1) multiply_strip_of<kVectors - 1>(vectors, product, first_column);
}

inline void multiply(const Product& product) {
  const int vectors = ceil_div(product.columns, kLanes);
  int done = 0;
  // Strips of even width, because a narrow one loads as often as it multiplies.
  for (int strips = ceil_div(vectors, kMaxStripVectors); strips > 0; --strips) {
    const int width = ceil_div(vectors - done, strips);
    multiply_strip_of(width, product, done * kLanes);
    done += width;
  }
}

inline void dot_rows(Matrix keys, Matrix rows, int row_count, int dim, float factor, ScoreTile tile) {
  for (int key = 0; key < tile.keys.size(); ++key) {
    float* results = tile.data + key * kPanelRows;
    store(0.0F, results);
    for (int row = 0; row < row_count; ++row) {
      Floats sums = 0.0F;
      for (int at = 0; at < dim; at += kLanes) sums += load(keys.row(key) + at) * load(rows.row(row) + at);
      results[row] = reduce(sums) * factor;
    }
  }
}

inline DotProduct dot(const float* left, const float* right, int dim) {
  Floats sums = 0.0F;
  Floats magnitudes = 0.0F;
  for (int at = 0; at < dim; at += kLanes) {
    sums += load(left + at) * load(right + at);
    magnitudes += abs(load(left + at)) * abs(load(right + at));
  }
  return {reduce(sums), reduce(magnitudes)};
}

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
