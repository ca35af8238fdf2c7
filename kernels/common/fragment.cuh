// The accumulator fragment of mma.sync and wgmma: a warp holds 16 rows, and each quad of lanes two of them, 8 apart.
#pragma once

#include "common/visibility.h"
#include "ptx/control.cuh"
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

namespace onchip::fragment {

// Register i lies in the thread's row `half(i)`, at column `first_column() + column(i)`.
ONCHIP_CONSTEXPR int half(int i) { return i / 2 % 2; }
ONCHIP_CONSTEXPR int column(int i) { return i / 4 * 8 + i % 2; }
ONCHIP_INLINE int first_column() { return ptx::lane() % 4 * 2; }
ONCHIP_INLINE int row_in_warp(int half) { return ptx::lane() / 4 + 8 * half; }

// The register with the thread's n-th element of one row.
ONCHIP_CONSTEXPR int index(int half, int n) { return n / 2 * 4 + 2 * half + n % 2; }

ONCHIP_INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ptx::kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(ptx::kAllLanes, x, 2));
}

ONCHIP_INLINE float quad_max_or_nan(float x) {
  x = ptx::max_or_nan(x, __shfl_xor_sync(ptx::kAllLanes, x, 1));
  return ptx::max_or_nan(x, __shfl_xor_sync(ptx::kAllLanes, x, 2));
}

ONCHIP_INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(ptx::kAllLanes, x, 1);
  return x + __shfl_xor_sync(ptx::kAllLanes, x, 2);
}

// The max over the thread's own elements of a row. With kOrNan, it is NaN if any of them is.
template <bool kOrNan = false, int kCount>
ONCHIP_INLINE float row_max(const float (&x)[kCount], int half) {
  const auto larger = [](float a, float b) { return kOrNan ? ptx::max_or_nan(a, b) : fmaxf(a, b); };
  float even = x[index(half, 0)], odd = x[index(half, 1)];
#pragma unroll
  for (int n = 2; n < kCount / 2; n += 2) {
    even = larger(even, x[index(half, n)]);
    odd = larger(odd, x[index(half, n + 1)]);
  }
  return larger(even, odd);
}

// Positive floats order as their bits do, and integers have a maximum of three in one instruction. Without a
// positive element it gives some negative one or, with kOrZero, zero.
template <bool kOrZero = false, int kCount>
ONCHIP_INLINE float row_max_if_positive(const float (&x)[kCount], int half) {
  const auto bits = [&](int n) { return __float_as_int(x[index(half, n)]); };
  int even = bits(0), odd = bits(1);
#pragma unroll
  for (int n = 2; n + 2 < kCount / 2; n += 4) {
    even = __vimax3_s32(even, bits(n), bits(n + 1));
    odd = __vimax3_s32(odd, bits(n + 2), bits(n + 3));
  }
  return __int_as_float(__vimax3_s32(kOrZero ? __vimax3_s32(even, odd, 0) : ::max(even, odd), bits(kCount / 2 - 2),
                                     bits(kCount / 2 - 1)));
}

template <int kCount>
ONCHIP_INLINE void scale_rows(float (&x)[kCount], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] *= factors[half(i)];
}

// Rounds a result into the left operand of the next product; the two layouts agree.
template <int kDtype, int kCount>
ONCHIP_INLINE void pack(u32 (&to)[kCount / 2], const float (&from)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) to[i] = ptx::pack<kDtype>(from[2 * i], from[2 * i + 1]);
}

// How many of the thread's elements in a row lie before `column`; negative when that lies before the row.
ONCHIP_INLINE int elements_before(int column) {
  const int distance = column - first_column();
  return (distance >> 3) * 2 + min(distance & 7, 2);
}

// Sets bit n if the thread's n-th element of a row lies in `columns`. Testing bits, rather than comparing twice for
// each element, lets the compiler set seven predicates with one instruction.
template <int kWords>
ONCHIP_INLINE void column_bits(u32 (&bits)[kWords], Range columns) {
  const int begin = elements_before(columns.begin);
  const int end = elements_before(columns.end);
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    const int first = clamped(begin - 32 * word, 0, 32);
    bits[word] = ptx::bit_run(first, clamped(end - 32 * word - first, 0, 32));
  }
}

ONCHIP_INLINE bool has_bit(const u32* bits, int n) { return (bits[n / 32] & 1U << n % 32) != 0; }

// Overwrites one row's elements outside the columns `kept`.
template <int kCount>
ONCHIP_INLINE void keep_columns(float (&x)[kCount], int half, Range kept, float hidden) {
  u32 bits[ceil_div(kCount / 2, 32)];
  column_bits(bits, kept);
#pragma unroll
  for (int n = 0; n < kCount / 2; ++n) {
    if (!has_bit(bits, n)) x[index(half, n)] = hidden;
  }
}

}  // namespace onchip::fragment
