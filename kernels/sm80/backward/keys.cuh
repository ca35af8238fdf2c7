// A warp's part of dK or dV, which stays in its registers for a whole tile.
#pragma once

#include "common/fragment.cuh"
#include "ptx/global.cuh"
#include "sm80/backward/shared.cuh"

namespace onchip::sm80 {

template <int kDim>
class KeyGradient {
 public:
  // Adds the transpose of P or dS, which starts at `first_column` of the tile of scores, times dO or Q.
  template <typename Rows, typename Meanwhile = Nothing>
  ONCHIP_INLINE void add(const BackwardShared& shared, int first_column, const Rows& rows, Meanwhile meanwhile = {}) {
    multiply_add<kDtype, kRows / kUnit>(
        sum_, shared.scores.factor<Side::kLeft, SumOver::kRows>(0, (first_column + first_own_key()) / kUnit),
        rows.template factor<Side::kRight, SumOver::kRows, kColumnWarps>(0, first_unit()), has_unit(kCount / 8 - 1),
        meanwhile);
  }

  // The whole CTA calls this. Aligned 16-bit rows pass through `buffer`, and leave as whole lines.
  template <typename Buffer>
  ONCHIP_INLINE void store(const BackwardShared& shared, const KeyTile& tile, View to, i64 split_stride, float factor,
                           bool add, Buffer& buffer) const {
    if (!to.present()) return;
    const bool wide = kIndexed || to.dtype == kFloat32;
    const int first_key = tile.first_key, bytes = wide ? 4 : 2;
    char* const start =
        to.as<char>() + (to.offset(tile.sequence.kv_origin, 0, tile.kv_head) + tile.split * split_stride) * bytes;
    const auto key_of = [&](int row) { return kIndexed ? shared.listed[row] : first_key + row; };
    const auto start_of = [&](int row) { return start + key_of(row) * (to.token_stride * bytes); };
    if (kConfig.aligned_out && !wide) {
      const auto writer = buffer.writer(first_own_key(), first_unit());
      for_each_pair(factor,
                    [&](int row, int column, float x, float y) { writer.put(row, column, ptx::pack<kDtype>(x, y)); });
      __syncthreads();
      buffer.template share_rows<kThreads>([&](auto piece) {
#pragma unroll
        for (int slab = 0; slab < Buffer::kSlabs; ++slab) {
          const int column = slab * kSlabColumns + piece.column;
          const uint4 x = ptx::load_shared_16_bytes(piece.address + slab * Buffer::kSlabBytes);
          ptx::stream_16_bytes(start_of(piece.row) + 2 * column, x, key_of(piece.row) >= 0 && column < kDim);
        }
      });
      return;
    }
    const int lane = ptx::lane_here();
    for_each_pair(factor, [&](int row, int column, float x, float y) {
      row += first_own_key() + lane / 4;
      column += first_unit() * kUnit + lane % 4 * 2;
      if (key_of(row) < 0 || column >= kDim) return;
      if (kConfig.aligned_out) return ptx::put_floats(start_of(row) + 4 * column, add, x, y);
      const auto put = [&](int own_column, float value) {
        char* const address = start_of(row) + own_column * to.dim_stride * bytes;
        wide ? ptx::put_floats(address, add, value) : ptx::store_half(address, ptx::pack<kDtype>(value, 0));
      };
      put(column, x);
      if (column + 1 < kDim) put(column + 1, y);
    });
  }

 private:
  static constexpr int kTall = kConfig.warp_keys() / kUnit;
  static constexpr int kColumnWarps = kConfig.column_warps();
  static constexpr int kCount = kConfig.warp_columns(kDim) / 2;

  static ONCHIP_INLINE int first_own_key() { return warp_here() / kColumnWarps * kUnit * kTall; }
  static ONCHIP_INLINE int first_unit() { return warp_here() % kColumnWarps; }

  ONCHIP_INLINE bool has_unit(int n) const {
    constexpr int kUnits = ceil_div(kDim, kUnit);
    return (n + 1) * kColumnWarps <= kUnits || n * kColumnWarps + first_unit() < kUnits;
  }

  // Rows and columns count from the thread's first.
  template <typename Visit>
  ONCHIP_INLINE void for_each_pair(float factor, Visit visit) const {
#pragma unroll
    for (int line = 0; line < 2 * kTall; ++line) {
#pragma unroll
      for (int i = line % 2 * 2; i < kCount; i += 4) {
        const int column = i / 8 * kColumnWarps * kUnit + fragment::column(i % 8);
        const float* x = sum_[line / 2] + i;
        if (has_unit(i / 8)) visit(8 * line, column, x[0] * factor, x[1] * factor);
      }
    }
  }

  float sum_[kTall][kCount] = {};
};

}  // namespace onchip::sm80
