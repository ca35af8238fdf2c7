// The vector types of the instruction set that is being built.
//
// Everything in this folder lives in the namespace ONCHIP_CPU_ISA, so that the linker cannot hand wide code to a
// baseline caller. For the same reason it may call nothing from outside that is not inlined; a test checks the symbols.
#pragma once

// GCC 12 warns about the undefined operands in its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <experimental/simd>
#pragma GCC diagnostic pop

#include <bit>

#include "cpu/tile_ops.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

namespace stdx = std::experimental;

using Floats = stdx::native_simd<float>;
using Ints = stdx::rebind_simd_t<int, Floats>;

inline constexpr int kLanes = Floats::size();
static_assert(kMaxLanes % kLanes == 0 && kPanelRows % kMaxLanes == 0);

ONCHIP_INLINE Floats load(const float* from) { return {from, stdx::element_aligned}; }
ONCHIP_INLINE Ints load(const int* from) { return {from, stdx::element_aligned}; }
ONCHIP_INLINE Ints load(const u32* from) { return load(reinterpret_cast<const int*>(from)); }
ONCHIP_INLINE void store(Ints value, u32* to) { value.copy_to(reinterpret_cast<int*>(to), stdx::element_aligned); }
ONCHIP_INLINE void store(Floats value, float* to) { value.copy_to(to, stdx::element_aligned); }

// On the compiler's own vectors, because under Clang libstdc++'s where() gives wrong lanes with AVX-512.
ONCHIP_INLINE Floats if_less(Floats left, Floats right, Floats chosen, Floats otherwise) {
  using Builtin [[gnu::vector_size(sizeof(Floats))]] = float;
  const auto is_less = std::bit_cast<Builtin>(left) < std::bit_cast<Builtin>(right);
  return std::bit_cast<Floats>(is_less ? std::bit_cast<Builtin>(chosen) : std::bit_cast<Builtin>(otherwise));
}

// Both keep a NaN in `value`. stdx::min and stdx::max are compiled on the promise that there is none.
ONCHIP_INLINE Floats at_least(Floats value, Floats low) { return if_less(value, low, low, value); }
ONCHIP_INLINE Floats at_most(Floats value, Floats high) { return if_less(high, value, high, value); }

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
