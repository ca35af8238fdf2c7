// Tiles in shared memory, which cp.async fills and ldmatrix reads, and their products on mma.sync.
#pragma once

#include "common/tile_shape.h"
#include "common/visibility.h"
#include "ptx/cp_async.cuh"
#include "ptx/shared.cuh"
#include "ptx/warp_mma.cuh"

namespace onchip::sm80 {

// A unit is 16 columns of a tile, or 16 rows.
inline constexpr int kUnit = 16;

enum class Side { kLeft, kRight };
enum class SumOver { kColumns, kRows };

// A warp's part of a tile, as one factor of a product. It takes every kStride-th unit of columns.
template <Side kSide, SumOver kSum, int kSlabBytes, int kStride>
class Factor {
 public:
  // The units that it takes within a slab must differ from `first_unit` only in bits which that lacks.
  ONCHIP_INLINE Factor(u32 tile, int first_row, int first_unit) {
    // The order of ldmatrix's four matrices must be that in which mma.sync takes its registers.
    constexpr bool kDownFirst = (kSide == Side::kLeft) == (kSum == SumOver::kColumns);
    const int lane = ptx::lane_here();
    const int row = kDownFirst ? lane % 16 : lane / 16 * 8 + lane % 8, piece = kDownFirst ? lane / 16 : lane / 8 % 2;
    address_ =
        swizzled(tile + (first_unit >> 2) * kSlabBytes + first_row * kSlabRowBytes, row, (first_unit & 3) * 2 + piece);
  }

  // `outer` counts the units of the result, and `step` those that are summed.
  ONCHIP_INLINE void read(u32 (&to)[4], int outer, int step) const {
    constexpr bool kTurned = kSum == SumOver::kRows;
    const int row = kUnit * (kTurned ? step : outer), unit = kStride * (kTurned ? outer : step);
    const u32 from = (address_ ^ unit % 4 * 32) + unit / 4 * kSlabBytes + row * kSlabRowBytes;
    kTurned ? ptx::load_matrices_transposed(to, from) : ptx::load_matrices(to, from);
  }

 private:
  u32 address_;
};

// A left factor that is the rounded result of an earlier product.
template <int kTall, int kCount>
struct HeldFactor {
  u32 pairs[kTall][kCount];

  ONCHIP_INLINE void read(u32 (&to)[4], int outer, int step) const {
    for (int i = 0; i < 4; ++i) to[i] = pairs[outer][4 * step + i];
  }
};

// How far a product has come.
struct Progress {
  int step = 0;
  int steps = 1;
};

struct Nothing {
  ONCHIP_INLINE void operator()(Progress) const {}
};

// For multiply_add: does all of its work at once, early in the product.
template <typename Work>
ONCHIP_INLINE auto early(Work work) {
  return [=](Progress at) {
    if (at.step == (at.steps - 1) / 4) work();
  };
}

// sum += left right, over kSteps units. Each sum[m] is a fragment of 16 rows. Without `has_last`, its last unit of
// columns is left out.
//
// A product leaves most issue slots free. So meanwhile(progress), which follows each step, costs little if it has
// no branch.
template <int kDtype, int kSteps, typename Sum, int kTall, int kCount, typename Left, typename Right,
          typename Meanwhile = Nothing>
ONCHIP_INLINE void multiply_add(Sum (&sum)[kTall][kCount], const Left& left, const Right& right, bool has_last = true,
                                Meanwhile meanwhile = {}) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    u32 a[kTall][4];
#pragma unroll
    for (int m = 0; m < kTall; ++m) left.read(a[m], m, step);
#pragma unroll
    for (int n = 0; n < kCount / 8; ++n) {
      if (n == kCount / 8 - 1 && !has_last) continue;
      u32 b[4];
      right.read(b, n, step);
#pragma unroll
      for (int m = 0; m < kTall; ++m) {
        for (int i = 0; i < 2; ++i) {
          if constexpr (kDtype == kInt8) {
            ptx::warp_multiply_add_int8(sum[m] + 8 * n + 4 * i, a[m], b[2 * i], b[2 * i + 1]);
          } else {
            ptx::warp_multiply_add<kDtype>(sum[m] + 8 * n + 4 * i, a[m], b[2 * i], b[2 * i + 1]);
          }
        }
      }
    }
    meanwhile(Progress{step, kSteps});
  }
}

// Stores a warp's fragments in a tile. The rule for `first_unit` is that of a Factor.
template <int kSlabBytes>
class PairWriter {
 public:
  ONCHIP_INLINE PairWriter(u32 tile, int first_row, int first_unit) {
    const int lane = ptx::lane_here();
    address_ =
        swizzled(tile + (first_unit >> 2) * kSlabBytes + first_row * kSlabRowBytes, lane / 4, (first_unit & 3) * 2) +
        lane % 4 * 4;
  }

  // Both are constant multiples of 8, to which the lane's place in a fragment is added.
  ONCHIP_INLINE void put(int row, int column, u32 pair) const {
    ptx::store_shared_word(
        (address_ ^ column % kSlabColumns * 2) + column / kSlabColumns * kSlabBytes + row * kSlabRowBytes, pair);
  }

 private:
  u32 address_;
};

// A row in global memory, which becomes zeros if it does not exist.
struct SourceRow {
  const u16* start;
  bool exists;
};

template <int kRows, int kColumns>
class alignas(128) Tile {
 public:
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  ONCHIP_INLINE u32 slab(int index) const { return ptx::shared_address(bytes_) + index * kSlabBytes; }

  template <Side kSide, SumOver kSum, int kStride = 1>
  ONCHIP_INLINE Factor<kSide, kSum, kSlabBytes, kStride> factor(int first_row, int first_unit) const {
    return {slab(0), first_row, first_unit};
  }

  ONCHIP_INLINE PairWriter<kSlabBytes> writer(int first_row, int first_unit) {
    return {slab(0), first_row, first_unit};
  }

  // Eight threads share a row, each with one piece of every slab.
  struct Piece {
    int row, column;
    u32 address;  // in the first slab
  };

  ONCHIP_INLINE Piece piece(int row, int index) const { return {row, 8 * index, swizzled(slab(0), row, index)}; }

  // Visits the thread's pieces, which lie kThreads / 8 rows apart.
  template <int kThreads, typename Visit>
  ONCHIP_INLINE void share_rows(Visit visit) const {
    const u32 thread = ptx::thread_here();
    const Piece own = piece(thread / 8, thread % 8);
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / 8) {
      if (first + kThreads / 8 <= kRows || first + own.row < kRows)
        visit(Piece{first + own.row, own.column, own.address + first * kSlabRowBytes});
    }
  }

  // Columns outside `columns` become zeros. It must begin on a multiple of 8.
  template <bool kWholePieces>
  static ONCHIP_INLINE void copy_pieces(Piece piece, SourceRow from, Range columns) {
#pragma unroll
    for (int index = 0; index < kSlabs; ++index) {
      const int column = index * kSlabColumns + piece.column;
      const bool wanted = from.exists & columns.contains(column);
      const u32 to = piece.address + index * kSlabBytes;
      if constexpr (kWholePieces) {
        ptx::copy_16_bytes_or_zeros(to, from.start + column, wanted, ptx::Eviction::kNormal);
      } else {
        ptx::copy_up_to_16_bytes(to, from.start + column, wanted ? min(2 * (columns.end - column), 16) : 0);
      }
    }
  }

  // The whole CTA calls these. locate(row) gives a SourceRow of kDim elements.
  template <int kThreads, int kDim, typename Locate>
  ONCHIP_INLINE void load(Locate locate) {
    share_rows<kThreads>([&](Piece own) { copy_pieces<kDim % 8 == 0>(own, locate(own.row), {0, kDim}); });
  }

  // The same for rows that lie `stride` apart, of which those in `rows` exist. It takes far fewer instructions.
  template <int kThreads, int kDim>
  ONCHIP_INLINE void load(const u16* first, i64 stride, Range rows) {
    const u16* from = nullptr;
    int round = 0;
    share_rows<kThreads>([&](Piece own) {
      from = round++ == 0 ? first + own.row * stride + own.column : from + kThreads / 8 * stride;
      copy_pieces<kDim % 8 == 0>(own, {from - own.column, rows.contains(own.row)}, {0, kDim});
    });
  }

  template <int kThreads, typename Test>
  ONCHIP_INLINE void clear_rows(Test is_spoilt) {
    share_rows<kThreads>([&](Piece own) {
      if (!is_spoilt(own.row)) return;
      for (int index = 0; index < kSlabs; ++index) ptx::store_shared_16_bytes(own.address + index * kSlabBytes, {});
    });
  }

 private:
  char bytes_[kSlabs * kSlabBytes];
};

}  // namespace onchip::sm80
