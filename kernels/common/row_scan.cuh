// One thread's reads and tests of a row of 16-bit numbers. The row starts on 16 bytes.
#pragma once

#include "common/view.h"

namespace onchip {

// From a multiple of 4 on, with zeros past the row's end.
ONCHIP_INLINE uint2 four_channels(const u16* row, int first, int dim) {
  if (dim - first >= 4) return *reinterpret_cast<const uint2*>(row + first);
  const auto one = [&](int i) { return first + i < dim ? u32{row[first + i]} : 0; };
  return {one(0) | one(1) << 16, one(2)};
}

// The bitwise or of `test` over the row's pairs of numbers.
template <typename Test>
ONCHIP_INLINE u32 any_pair(const u16* row, int dim, Test test) {
  u32 found = 0;
  int at = 0;
#pragma unroll 2
  for (; at + 8 <= dim; at += 8) {
    const uint4 x = *reinterpret_cast<const uint4*>(row + at);
    found |= test(x.x) | test(x.y) | test(x.z) | test(x.w);
  }
#pragma unroll 1
  for (; at < dim; ++at) found |= test(row[at]);
  return found;
}

ONCHIP_INLINE bool row_is_finite(const View& view, i64 offset, int dim) {
  // Adding 1 to an exponent of all ones carries into the sign.
  const u32 exponents = view.dtype == kBFloat16 ? 0x7f807f80 : 0x7c007c00;
  const u32 ones = exponents & ~(exponents << 1);
  return (any_pair(view.as<const u16>() + offset, dim, [&](u32 x) { return (x & exponents) + ones; }) & 0x80008000) ==
         0;
}

ONCHIP_INLINE bool row_is_zero(const View& view, i64 offset, int dim) {
  return (any_pair(view.as<const u16>() + offset, dim, [](u32 x) { return x; }) & 0x7fff7fff) == 0;
}

}  // namespace onchip
