// The operations that generated code calls, beside those of integer_math.h and CUDA's own.
#pragma once

#include "common/function/code.cuh"
#include "ptx/convert.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"

namespace onchip::function {

ONCHIP_INLINE int small_quotient(int a, int b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
ONCHIP_INLINE int small_remainder(int a, int b) { return b == 0 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0)) * b; }

ONCHIP_INLINE float real_of(int base, int offset) {
  return offset == 0 ? static_cast<float>(base) : __fadd_rn(static_cast<float>(base), static_cast<float>(offset));
}

// These take a few instructions, and are within about 2^-21 of the truth.
ONCHIP_INLINE float fast_exp(float x) { return ptx::exp2(__fmul_rn(x, kLog2e)); }
ONCHIP_INLINE float fast_log(float x) { return __fmul_rn(ptx::log2(x), kLn2); }
ONCHIP_INLINE float fast_sigmoid(float x) { return ptx::reciprocal(__fadd_rn(1, fast_exp(-x))); }

ONCHIP_INLINE float within_a_turn(float x) {
  const float turns = rintf(__fmul_rn(x, 0.15915494F));
  return fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, x));
}

ONCHIP_INLINE float fast_power(float base, float exponent) {
  const float size = exponent == 0 || fabsf(base) == 1 ? 1 : ptx::exp2(__fmul_rn(ptx::log2(fabsf(base)), exponent));
  const float half = __fmul_rn(exponent, 0.5F);
  const float sign = rintf(half) == half ? 1 : rintf(exponent) == exponent ? -1 : kNaN;
  return base < 0 ? __fmul_rn(size, sign) : size;
}

// In these, Offset is int if all tensors of the call are small enough.
template <typename Offset, typename Index>
ONCHIP_INLINE auto from_start(Index index, i64 size) {
  return index + (index < 0 ? static_cast<Offset>(size) : 0);
}

// Garbage in, as at rows that do not exist, gives an offset that is not used.
template <typename Offset>
struct Element {
  u64 offset = 0;
  u64 place = 0;
  bool is_inside = true;

  template <typename... Indices>
  ONCHIP_INLINE explicit Element(const Tensor& tensor, Indices... indices) {
    [[maybe_unused]] int side = 0;
    (add(tensor, side++, indices), ...);
    if constexpr (sizeof(Offset) == 4) offset = static_cast<int>(offset);
  }

 private:
  template <typename Index>
  ONCHIP_INLINE void add(const Tensor& tensor, int side, Index index) {
    const bool is_small = sizeof(Offset) == 4 && sizeof(Index) == 4;
    is_inside &= is_small ? static_cast<u32>(index) < static_cast<u32>(tensor.sizes[side])
                          : static_cast<u64>(index) < static_cast<u64>(tensor.sizes[side]);
    offset += static_cast<u64>(index) * tensor.strides[side];
    place = place * tensor.sizes[side] + index;
  }
};

template <int kDtype>
ONCHIP_INLINE auto read(const Tensor& tensor, u64 offset, bool wanted) {
  const auto at = [&]<typename T>(T) {
    return ptx::load_constant(static_cast<const T*>(tensor.data) + offset, wanted);
  };
  if constexpr (kDtype == kBool) return at(u8{}) != 0;
  if constexpr (kDtype == kInt32) return static_cast<int>(at(u32{}));
  if constexpr (kDtype == kInt64) return static_cast<i64>(at(u64{}));
  if constexpr (kDtype == kFloat32) return __uint_as_float(at(u32{}));
  if constexpr (kDtype == kFloat16 || kDtype == kBFloat16) return ptx::unpack<kDtype>(at(u16{})).x;
}

template <int kDtype, typename Offset, typename... Indices>
ONCHIP_INLINE auto load(const Tensor& tensor, Indices... indices) {
  const Element<Offset> element(tensor, indices...);
  return read<kDtype>(tensor, element.offset, element.is_inside);
}

template <typename Offset, typename... Indices>
ONCHIP_INLINE i64 locate(const Tensor& tensor, Indices... indices) {
  const Element<Offset> element(tensor, indices...);
  return element.is_inside ? static_cast<i64>(element.place) : -1;
}

}  // namespace onchip::function
