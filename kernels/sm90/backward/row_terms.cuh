// Lets the tensor cores add each row's shift to S, and subtract its delta from dP, in one more step of each product.
//
// A thread holds many rows of these transposed products. Loading a number for each from shared memory would move as
// many bytes as dQ does, and beside a product such loads get a third of the bandwidth at best.
#pragma once

#include "sm90/common/shared_tile.cuh"

namespace onchip {

// A row of the B operand: the shift and -delta, each as three BF16 numbers that add up to half of it. A step sums over
// 16 numbers, and reads these 8 twice.
struct alignas(16) RowTerms {
  static constexpr int kShift = 0, kDelta = 1;

  uint2 terms[2];

  // Each product multiplies the other's terms by 0, so what is not finite becomes terms whose sum overflows.
  static ONCHIP_INLINE uint2 split(float x) {
    constexpr u32 kHigh = 0xffff0000, kLargest = 0x7f7f7f7f;
    const float half = 0.5F * x;
    const float rest = half - __uint_as_float(__float_as_uint(half) & kHigh);
    const float last = rest - __uint_as_float(__float_as_uint(rest) & kHigh);
    const u32 overflow = x < 0 ? kLargest | 0x80008000 : kLargest;
    if (x - x != 0) return {overflow, 0};
    return {__byte_perm(__float_as_uint(half), __float_as_uint(rest), 0x7632), __float_as_uint(last) >> 16};
  }
};

// The A operands, which pick one of the two. All 64 rows read the same 8.
struct alignas(128) TermPickers {
  u32 words[2][32];

  // For a warp.
  ONCHIP_INLINE void init() {
    constexpr u32 kOnes = 0x3f803f80;
    for (int term = 0; term < 2; ++term) words[term][ptx::lane()] = ptx::lane() % 4 / 2 == term ? kOnes : 0;
  }

  // Only issues the product.
  template <int kCount>
  ONCHIP_INLINE void add(float (&sum)[kCount], int term, const RowTerms* rows) const {
    const u64 picker = ptx::shared_address(words[term]) / 16;  // a descriptor whose strides are 0
    ptx::Wgmma<2 * kCount>::template run<kBFloat16, 0, 0>(
        sum, picker, ptx::wgmma_plain_descriptor(ptx::shared_address(rows) / 16, 0), true);
  }
};

}  // namespace onchip
