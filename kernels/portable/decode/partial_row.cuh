// Some columns of a row whose keys were cut into parts: how they are joined, and written out.
#pragma once

#include "common/element.cuh"
#include "common/sink.cuh"
#include "portable/decode/params.h"
#include "ptx/control.cuh"

namespace onchip {

// Each quad is four neighbouring columns.
template <int kQuads>
struct PartialRow {
  static constexpr int kAtOnce = 4;

  PartSoftmax softmax = {kMinusInfinity, 0};
  float4 sums[kQuads] = {};

  // Takes every `stride`-th part from `first` on. One whose total is 0 has offset -inf, and its sums may be anything.
  template <typename Read>
  ONCHIP_INLINE void add_parts(int first, int stride, int parts, Read read) {
#pragma unroll 1
    for (; first < parts; first += kAtOnce * stride) {
      PartialRow batch[kAtOnce];
      float top = softmax.offset;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * stride < parts) batch[i] = read(first + i * stride);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) top = fmaxf(top, batch[i].softmax.offset);
      raise_offset(top);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float factor = ptx::exp2(batch[i].softmax.offset - top);
        if (batch[i].softmax.total != 0)
          combine(batch[i], [&](float own, float other) { return fmaf(other, factor, own); });
      }
    }
  }

  // Over the lanes that are a multiple of `lanes` apart.
  ONCHIP_INLINE void add_across(int lanes) {
    float top = softmax.offset;
#pragma unroll 1
    for (int mask = lanes; mask < 32; mask *= 2) top = fmaxf(top, __shfl_xor_sync(ptx::kAllLanes, top, mask));
    raise_offset(top);
#pragma unroll 1
    for (int mask = lanes; mask < 32; mask *= 2) {
      combine(*this, [&](float own, float) { return own + __shfl_xor_sync(ptx::kAllLanes, own, mask); });
    }
  }

 private:
  template <typename Join>
  ONCHIP_INLINE void combine(const PartialRow& other, Join join) {
    softmax.total = join(softmax.total, other.softmax.total);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 &own = sums[i], &more = other.sums[i];
      sums[i] = {join(own.x, more.x), join(own.y, more.y), join(own.z, more.z), join(own.w, more.w)};
    }
  }

  ONCHIP_INLINE void raise_offset(float offset) {
    const float factor = offset == softmax.offset ? 1 : ptx::exp2(softmax.offset - offset);
    combine(*this, [&](float own, float) { return own * factor; });
    softmax.offset = offset;
  }
};

// Adds any sink, writes the LSE if asked, and returns the factor that normalises the row's sums.
template <typename Results>
ONCHIP_INLINE float finish_softmax(const Results& params, PartSoftmax softmax, RowIndex at, bool writes_lse) {
  const View &sinks = params.sinks, &lses = params.lse;
  float total = softmax.total;
  float lse = softmax.offset + ptx::log2(total);
  if (sinks.present())
    add_sink(sinks.as<const float>()[at.head * sinks.head_stride] * kLog2e, softmax.offset, lse, total);
  if (writes_lse && lses.present()) lses.as<float>()[at.in(lses)] = lse * kLn2;
  return softmax.total == 0 ? 0 : ptx::reciprocal(total);
}

// The quads start `stride` columns apart.
template <typename Results, int kQuads>
ONCHIP_INLINE void write_row(const Results& params, const PartialRow<kQuads>& row, RowIndex at, int column,
                             int stride = 0) {
  const float factor = finish_softmax(params, row.softmax, at, column == 0);
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad, column += stride) {
    const float4& sums = row.sums[quad];
    const Elements<4> out{{sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor}};
    if (params.aligned_out) {
      out.write(params.out, at.in(params.out, column));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) Elements<1>{{out.x[i]}}.write(params.out, at.in(params.out, column + i));
    }
  }
}

}  // namespace onchip
