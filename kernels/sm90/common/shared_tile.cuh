// Tiles in shared memory, and the products that read them. Where a tile is of 8 bits, its columns count pairs.
#pragma once

#include "common/sequences.h"
#include "ptx/control.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/shape.h"

namespace onchip {

// The tensor maps of K and V begin at the first key that any row sees, so that TMA reads zeros before the window. In a
// packed batch that key differs by sequence, so it is added to the origin instead.
ONCHIP_INLINE ptx::Corner key_corner(bool packed, const Sequences& all, const Visibility& visibility,
                                     const Sequence& sequence, int kv_head, int key) {
  if (!packed) return {0, kv_head, key - all.unseen_keys, sequence.kv_origin};
  const int unseen = visibility.first_seen(sequence.lengths);
  asm volatile("");  // keeps this a branch: short tiles wait for the loader
  return {0, kv_head, key - unseen, sequence.kv_origin + unseen};
}

// A tile, or its part from some row or slab on, as the tensor cores read it.
template <int kSlabBytes>
struct Operand {
  u32 address16;

  ONCHIP_INLINE Operand from_row(int row) const { return {address16 + row * (kSlabRowBytes / 16)}; }
  ONCHIP_INLINE Operand from_slab(int slab) const { return {address16 + slab * (kSlabBytes / 16)}; }

  // Descriptors of the 16 columns, or the 16 rows, that one step of a product sums over.
  ONCHIP_INLINE u64 columns(int step) const {
    return ptx::wgmma_descriptor(from_slab(step / 4).address16 + step % 4 * 2, 16);
  }
  ONCHIP_INLINE u64 rows(int step) const { return ptx::wgmma_descriptor(from_row(16 * step).address16, kSlabBytes); }
};

template <int kRows, int kColumns>
class alignas(1024) SharedTile {
 public:
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  ONCHIP_INLINE u32 slab(int index) const { return ptx::shared_address(bytes_) + index * kSlabBytes; }
  template <int kCtas>
  ONCHIP_INLINE Operand<kSlabBytes> operand() const {
    return {ptx::operand_address<kCtas>(bytes_)};
  }

  // One thread calls this. `rows` is the height of the map's box.
  ONCHIP_INLINE void load(const TensorMap& map, ptx::Corner corner, ptx::Barrier& full, ptx::Eviction eviction,
                          int rows = kRows) {
    full.arrive_expecting(tile_bytes(rows, kColumns));
    load_rows(map, corner, 0, full, eviction);
  }

  // A part of the tile, whose bytes the caller announces.
  ONCHIP_INLINE void load_rows(const TensorMap& map, ptx::Corner corner, int first_row, ptx::Barrier& full,
                               ptx::Eviction eviction = ptx::Eviction::kNormal) {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i, corner.column += kSlabColumns) {
      ptx::load_box(slab(i) + first_row * kSlabRowBytes, map, corner, full, eviction);
    }
  }

  // Turns the rows that `is_spoilt` into zeros. One thread calls this, or with kLanes = 32 a warp.
  template <int kLanes, typename IsSpoilt>
  ONCHIP_INLINE void clear_rows(IsSpoilt is_spoilt) {
#pragma unroll 1
    for (int piece = kLanes == 1 ? 0 : ptx::lane_here(); piece < 8 * kRows; piece += kLanes) {
      if (!is_spoilt(piece / 8)) continue;
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) ptx::store_shared_16_bytes(slab(i) + 16 * piece, {});
    }
    ptx::publish_shared_writes();
  }

  // Likewise for a tile that is being loaded on `landed`, a barrier of the caller's own; then hands it over on `full`.
  template <int kLanes, typename IsSpoilt>
  ONCHIP_INLINE void clean(ptx::Barrier& landed, ptx::Barrier& full, IsSpoilt is_spoilt) {
    landed.wait(0);
    clear_rows<kLanes>(is_spoilt);
    if constexpr (kLanes > 1) __syncwarp();
    if (kLanes > 1 && ptx::lane() != 0) return;
    landed.arrive();  // ends the odd phase too, so that the caller need not count them
    full.arrive();
  }

  static ONCHIP_INLINE void prefetch(const TensorMap& map, ptx::Corner corner, ptx::Eviction eviction) {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i, corner.column += kSlabColumns) ptx::prefetch_box(map, corner, eviction);
  }

  // A warp reads the first kHeld columns of its 16 rows, as the left operand of a product.
  template <int kHeld>
  ONCHIP_INLINE void read_fragment(u32* fragment, int first_row) const {
    const int lane = kHeld > 0 ? ptx::lane_here() : 0;
#pragma unroll
    for (int step = 0; step < kHeld / 16; ++step) {
      const int piece = step % 4 * 2 + lane / 16;
      ptx::load_matrices(fragment + 4 * step, swizzled(slab(step / 4), first_row + lane % 16, piece));
    }
  }

  // A warp writes its 16 rows of a result as 16 columns of the tile.
  ONCHIP_INLINE void write_transposed(const u32 (&fragment)[kRows / 4], int first_column, int lane) {
    const u32 first = swizzled(slab(first_column / kSlabColumns), lane / 16 * 8 + lane % 8,
                               first_column % kSlabColumns / 8 + lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      ptx::store_matrices_transposed(first + 16 * step * kSlabRowBytes, fragment + 4 * step);
    }
  }

  // The whole CTA calls this.
  ONCHIP_INLINE void clear_from_row(int row) {
    for (int i = 0; i < kSlabs; ++i) {
      auto* pieces = reinterpret_cast<uint4*>(bytes_ + i * kSlabBytes);
      for (int piece = row * 8 + threadIdx.x; piece < kRows * 8; piece += blockDim.x) pieces[piece] = {};
    }
  }

 private:
  char bytes_[kSlabs * kSlabBytes];
};

// Each of these only issues its product. The caller fences before, and commits and waits after.

// d = a b^T, over kDepth columns of both, plus d if `add`. The first kHeld columns of a come from registers, which
// spares shared memory.
template <int kDtype, int kDepth, int kHeld, typename Sum, int kCount, int kA, int kB>
ONCHIP_INLINE void multiply_by_transpose(Sum (&d)[kCount], const u32* held, Operand<kA> a, Operand<kB> b, bool add) {
  using Product = ptx::Wgmma<2 * kCount, kDtype == kInt8>;
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    if (step < kHeld / 16) {
      Product::template run<kDtype, 0>(d, held + 4 * step, b.columns(step), add || step > 0);
    } else {
      Product::template run<kDtype, 0, 0>(d, a.columns(step), b.columns(step), add || step > 0);
    }
  }
}

// d = a b, over kDepth rows of b, plus d if `add`. One instruction cannot name more registers than a thread starts
// with, so with kInParts the columns past 128 get their own.
template <int kDtype, int kDepth, bool kInParts = false, int kCount, typename B>
ONCHIP_INLINE void multiply(float (&d)[kCount], const u32* a, B b, bool add) {
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    const bool adds = add || step > 0;
    if constexpr (kInParts && kCount > 64) {
      ptx::Wgmma<128>::template run<kDtype, 1>(d, a + 4 * step, b.rows(step), adds);
      ptx::Wgmma<2 * kCount - 128>::template run<kDtype, 1>(d + 64, a + 4 * step, b.from_slab(2).rows(step), adds);
    } else {
      ptx::Wgmma<2 * kCount>::template run<kDtype, 1>(d, a + 4 * step, b.rows(step), adds);
    }
  }
}

// d = a^T b^T, over kDepth rows of a's first slab and as many columns of b.
template <int kDtype, int kDepth, int kCount, int kA, int kB>
ONCHIP_INLINE void multiply_transposes(float (&d)[kCount], Operand<kA> a, Operand<kB> b) {
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::Wgmma<2 * kCount>::template run<kDtype, 1, 0>(d, a.rows(step), b.columns(step), step > 0);
  }
}

}  // namespace onchip
