// Writes a warp's 16 rows of a result to global memory.
#pragma once

#include "common/fragment.cuh"
#include "common/tile_shape.h"
#include "ptx/global.cuh"
#include "ptx/shared.cuh"

namespace onchip {

struct RowPlace {
  char* start;
  bool exists;
};

struct alignas(128) Staging {
  char bytes[kStagingBytes];
};

// Aligned 16-bit rows pass through the warp's staging buffer and leave as whole lines.
template <int kDtype, int kColumns, int kCount, typename Locate>
ONCHIP_INLINE void store_lines(const float (&x)[kCount], const float (&factors)[2], Staging& staging, Locate locate) {
  const u32 slab = ptx::shared_address(&staging);
  const int lane = ptx::lane_here();
  const int piece = lane % 8;
  RowPlace places[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) places[i] = locate(4 * i + lane / 8);
#pragma unroll
  for (int first = 0; first < kColumns; first += kSlabColumns) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (first + 16 * step >= kColumns) continue;
      const float* from = x + first / 2 + 8 * step;
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = ptx::pack<kDtype>(from[2 * i] * factors[i % 2], from[2 * i + 1] * factors[i % 2]);
      }
      if constexpr (ptx::kHasStmatrix) {
        ptx::store_matrices(swizzled(slab, lane % 16, 2 * step + lane / 16), pairs);
      } else {
        const u32 own = swizzled(slab, lane / 4, 0) + lane % 4 * 4;
        for (int i = 0; i < 4; ++i)
          ptx::store_shared_word((own ^ (2 * step + i / 2) * 16) + i % 2 * 8 * kSlabRowBytes, pairs[i]);
      }
    }
    __syncwarp();
    uint4 pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pieces[i] = ptx::load_shared_16_bytes(swizzled(slab, 4 * i + lane / 8, piece));
    __syncwarp();
    const bool in_row = first + kSlabColumns <= kColumns || first + 8 * piece < kColumns;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::stream_16_bytes(places[i].start + 16 * piece + 2 * first, pieces[i], places[i].exists && in_row);
    }
  }
}

// Calls write(address, left, right, has_right) for each of the thread's pairs of columns.
template <int kColumns, int kCount, typename Locate, typename Write>
ONCHIP_INLINE void for_each_pair(const float (&x)[kCount], const float (&factors)[2], i64 column_bytes, Locate locate,
                                 Write write) {
  const int lane = ptx::lane_here();
  const int first = lane % 4 * 2;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowPlace place = locate(lane / 4 + 8 * r);
    if (!place.exists) continue;
    char* address = place.start + first * column_bytes;
#pragma unroll
    for (int i = 2 * r; i < kCount; i += 4, address += 8 * column_bytes) {
      const int room = kColumns - fragment::column(i);
      if (first < room) write(address, x[i] * factors[r], x[i + 1] * factors[r], first + 1 < room);
    }
  }
}

// Stores the first kColumns columns of x, each row times its factor, as `like` has them. `locate` takes a row from 0
// to 15. kAligned promises dense rows that start and end on multiples of 8 elements. Only float32 can `add`.
template <int kDtype, int kColumns, bool kAligned, int kCount, typename Locate>
ONCHIP_INLINE void store_rows(const float (&x)[kCount], const float (&factors)[2], const View& like, bool add,
                              Staging& staging, Locate locate) {
  const bool wide = like.dtype == kFloat32;
  if constexpr (kAligned) {
    if (!wide) return store_lines<kDtype, kColumns>(x, factors, staging, locate);
    for_each_pair<kColumns>(x, factors, sizeof(float), locate,
                            [&](char* to, float left, float right, bool) { ptx::put_floats(to, add, left, right); });
  } else {
    const i64 column_bytes = like.dim_stride * (wide ? 4 : 2);
    const auto write = [&](char* to, float value) {
      wide ? ptx::put_floats(to, add, value) : ptx::store_half(to, ptx::pack<kDtype>(value, 0));
    };
    for_each_pair<kColumns>(x, factors, column_bytes, locate, [&](char* to, float left, float right, bool has_right) {
      write(to, left);
      if (has_right) write(to + column_bytes, right);
    });
  }
}

}  // namespace onchip
