// Reads and writes of tensors whose type is known only at run time, for the kernels that are bound by memory.
#pragma once

#include "ptx/convert.cuh"

namespace onchip {

struct RowIndex {
  i64 batch;
  int token, head;

  // Rows are numbered with heads fastest.
  static ONCHIP_INLINE RowIndex of(u64 row, u32 tokens, u32 heads) {
    const u64 token = row / heads;
    const u64 batch = token / tokens;
    return {static_cast<i64>(batch), static_cast<int>(token - batch * tokens), static_cast<int>(row - token * heads)};
  }

  ONCHIP_INLINE i64 in(const View& view, int column = 0) const {
    return view.offset(batch, token, head) + column * view.dim_stride;
  }
};

ONCHIP_INLINE float2 unpack(int dtype, u32 pair) {
  return dtype == kBFloat16 ? ptx::unpack<kBFloat16>(pair) : ptx::unpack<kFloat16>(pair);
}

ONCHIP_INLINE u32 pack(int dtype, float low, float high) {
  return dtype == kBFloat16 ? ptx::pack<kBFloat16>(low, high) : ptx::pack<kFloat16>(low, high);
}

// kWidth neighbouring elements of a row. More than one need a dim stride of 1 and an offset that is a multiple.
template <int kWidth>
struct Elements {
  float x[kWidth] = {};

  static ONCHIP_INLINE Elements read(const View& from, i64 offset) {
    Elements all;
    if (from.dtype == kFloat32) {
      const Run<float, kWidth> run = at<float, kWidth>(from.as<float>() + offset);
      for (int i = 0; i < kWidth; ++i) all.x[i] = run.x[i];
    } else if constexpr (kWidth == 1) {
      all.x[0] = unpack(from.dtype, from.as<u16>()[offset]).x;
    } else {
      const Run<u32, kWidth / 2> run = at<u32, kWidth / 2>(from.as<u16>() + offset);
      for (int i = 0; i < kWidth; i += 2) {
        const float2 pair = unpack(from.dtype, run.x[i / 2]);
        all.x[i] = pair.x;
        all.x[i + 1] = pair.y;
      }
    }
    return all;
  }

  ONCHIP_INLINE void write(const View& to, i64 offset) const {
    if (to.dtype == kFloat32) {
      Run<float, kWidth> run;
      for (int i = 0; i < kWidth; ++i) run.x[i] = x[i];
      at<float, kWidth>(to.as<float>() + offset) = run;
    } else if constexpr (kWidth == 1) {
      to.as<u16>()[offset] = pack(to.dtype, x[0], 0);
    } else {
      Run<u32, kWidth / 2> run;
      for (int i = 0; i < kWidth; i += 2) run.x[i / 2] = pack(to.dtype, x[i], x[i + 1]);
      at<u32, kWidth / 2>(to.as<u16>() + offset) = run;
    }
  }

  // Adds what is there first, if asked.
  ONCHIP_INLINE void put(const View& to, i64 offset, bool add) {
    if (add) *this += read(to, offset);
    write(to, offset);
  }

  ONCHIP_INLINE void operator+=(const Elements& other) {
    for (int i = 0; i < kWidth; ++i) x[i] += other.x[i];
  }

 private:
  // The alignment lets the compiler move a run in wide accesses.
  template <typename T, int kCount>
  struct alignas(min(4 * kCount, 16)) Run {
    T x[kCount];
  };

  template <typename T, int kCount>
  static ONCHIP_INLINE Run<T, kCount>& at(void* address) {
    return *static_cast<Run<T, kCount>*>(address);
  }
};

// Marks a row of results as unusable.
ONCHIP_INLINE void spoil_row(const View& out, const View& lse, RowIndex at, int dim) {
  const Elements<1> nan{{kNaN}};
  if (lse.present()) lse.as<float>()[at.in(lse)] = kNaN;
#pragma unroll 1
  for (int column = 0; column < dim; ++column) nan.write(out, at.in(out, column));
}

}  // namespace onchip
