// A tile of the bias in shared memory: rows of queries by keys.
#pragma once

#include "common/fragment.cuh"
#include "common/mask_layout.h"
#include "common/tile_shape.h"
#include "ptx/shared.cuh"

namespace onchip {

// Each read gives the bias of 8 registers of a product: 16 of its columns, for a warp's 16 rows. `Tile` is the
// architecture's tile of slabs, which knows how to load it.
template <template <int, int> class Tile, int kDtype, int kRows, int kKeys>
class BiasTile : public Tile<kRows, kKeys * max(bias_width(kDtype), 1)> {
 public:
  static_assert(kDtype == 0 || kKeys <= kMostBiasKeys);

  ONCHIP_INLINE void read(float (&x)[8], int first_row, int first_key, int lane) const {
    if constexpr (kDtype == kFloat32) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const auto* pair = reinterpret_cast<const float2*>(
            element(first_row + 8 * fragment::half(i), lane / 4, first_key + fragment::column(i), lane % 4 * 2));
        x[i] = pair->x;
        x[i + 1] = pair->y;
      }
    } else {
      u32 pairs[4];
      ptx::load_matrices(pairs, matrix_row(first_row, lane % 16, first_key, lane / 16));
      widen(x, pairs);
    }
  }

  // For a product whose rows are keys.
  ONCHIP_INLINE void read_transposed(float (&x)[8], int first_row, int first_key, int lane) const {
    if constexpr (kDtype == kFloat32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        x[i] = *element(first_row + i / 4 * 8, lane % 4 * 2 + i % 2, first_key + 8 * fragment::half(i), lane / 4);
      }
    } else {
      u32 pairs[4];
      ptx::load_matrices_transposed(pairs, matrix_row(first_row, lane / 16 * 8 + lane % 8, first_key, lane / 8 % 2));
      widen(x, pairs);
    }
  }

 private:
  // In these two, `first_row` and `first_key` are multiples of 8, and the lanes add `row` and `piece` or `key`.
  ONCHIP_INLINE u32 matrix_row(int first_row, int row, int first_key, int piece) const {
    return swizzled(this->slab(first_key / kSlabColumns) + first_row * kSlabRowBytes, row,
                    first_key % kSlabColumns / 8 + piece);
  }

  ONCHIP_INLINE const float* element(int first_row, int row, int first_key, int key) const {
    const u32 slab = first_key / 32 * this->kSlabBytes + first_row * kSlabRowBytes;
    const char* piece = reinterpret_cast<const char*>(this) + swizzled(slab, row, first_key % 32 / 4 + key / 4);
    return reinterpret_cast<const float*>(piece) + key % 4;
  }

  static ONCHIP_INLINE void widen(float (&x)[8], const u32 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::unpack<kDtype>(pairs[i]);
      x[2 * i] = pair.x;
      x[2 * i + 1] = pair.y;
    }
  }
};

}  // namespace onchip
