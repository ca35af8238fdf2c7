// The element types of tensors. Conversions round to nearest even.
#pragma once

#include "common/e4m3.h"
#include "cpu/simd/vector.hpp"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace onchip::cpu::ONCHIP_CPU_ISA {

template <typename Element>
ONCHIP_INLINE void store_lane_by_lane(Floats values, typename Element::Stored* to) {
  float lanes[kLanes];
  store(values, lanes);
  int narrowed[kLanes];
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) narrowed[lane] = Element::narrow(lanes[lane]);
  load(narrowed).copy_to(to, stdx::element_aligned);
}

struct Float32 {
  using Stored = float;
  ONCHIP_INLINE static float widen(float stored) { return stored; }
  ONCHIP_INLINE static float narrow(float value) { return value; }
  ONCHIP_INLINE static Floats load_vector(const float* from) { return load(from); }
  ONCHIP_INLINE static void store_vector(Floats values, float* to) { store(values, to); }
};

struct BFloat16 {
  using Stored = u16;

  ONCHIP_INLINE static float widen(u16 stored) { return std::bit_cast<float>(u32{stored} << 16); }

  ONCHIP_INLINE static u32 narrow(float value) {
    const u32 bits = std::bit_cast<u32>(value);
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return (is_nan ? 0x7FC00000U : bits + 0x7FFFU + (bits >> 16 & 1)) >> 16;
  }

  ONCHIP_INLINE static Floats load_vector(const u16* from) {
    return std::bit_cast<Floats>(Ints(from, stdx::element_aligned) << 16);
  }

  ONCHIP_INLINE static void store_vector(Floats values, u16* to) { store_lane_by_lane<BFloat16>(values, to); }
};

struct Float16 {
  using Stored = u16;
  static constexpr u32 kBiasGap = (127U - 15U) << 23;

  ONCHIP_INLINE static float widen(u16 stored) {
    const u32 magnitude = stored & 0x7FFFU;
    const u32 normal = (magnitude << 13) + (magnitude >= 0x7C00U ? 2 * kBiasGap : kBiasGap);
    const u32 subnormal = std::bit_cast<u32>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return std::bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | (stored & 0x8000U) << 16);
  }

  ONCHIP_INLINE static u32 narrow(float value) {
    const u32 bits = std::bit_cast<u32>(value);
    const u32 magnitude = bits & 0x7FFFFFFFU;
    const u32 normal = min((magnitude - kBiasGap + 0xFFFU + (magnitude >> 13 & 1)) >> 13, 0x7C00U);
    // The last bit of a float near 1/2 is worth 2^-24, as is that of a subnormal half.
    const u32 subnormal = std::bit_cast<u32>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<u32>(0.5F);
    const u32 number = magnitude < std::bit_cast<u32>(0x1p-14F) ? subnormal : normal;
    return (magnitude > 0x7F800000U ? 0x7E00U : number) | (bits >> 16 & 0x8000U);
  }

  ONCHIP_INLINE static Floats load_vector(const u16* from) {
#if defined(__AVX512F__)
    return std::bit_cast<Floats>(_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
#elif defined(__F16C__)
    return std::bit_cast<Floats>(_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#else
    return Floats([from](auto lane) { return widen(from[lane]); });
#endif
  }

  ONCHIP_INLINE static void store_vector(Floats values, u16* to) { store_lane_by_lane<Float16>(values, to); }
};

// It has no infinities: what is too large becomes 448.
struct E4M3 {
  using Stored = u8;

  ONCHIP_INLINE static float widen(u8 stored) { return widen_vector(Ints(int{stored}))[0]; }

  ONCHIP_INLINE static u32 narrow(float value) { return float_to_e4m3(value); }

  ONCHIP_INLINE static Floats load_vector(const u8* from) { return widen_vector(Ints(from, stdx::element_aligned)); }
  ONCHIP_INLINE static void store_vector(Floats values, u8* to) { store_lane_by_lane<E4M3>(values, to); }

 private:
  ONCHIP_INLINE static Floats widen_vector(Ints stored) {
    const Ints magnitude = stored & 0x7F;
    // Adding 1 to NaN's code, and to no other, carries into a bit that then fills the exponent.
    const Ints if_nan = (magnitude + 1) << 24 >> 31 & 0x7FC00000;
    const Floats normal = std::bit_cast<Floats>(((magnitude << 20) + int{kE4M3BiasGap}) | if_nan);
    // A subnormal was given a leading 1 and half the weight that it has.
    const Floats number = at_most(normal, normal + normal - 0x1p-6F);
    return std::bit_cast<Floats>(std::bit_cast<Ints>(number) | (stored ^ magnitude) << 24);
  }
};

// What is too large becomes 127 or -127, and NaN becomes 0.
struct Int8 {
  using Stored = int8_t;

  ONCHIP_INLINE static float widen(int8_t stored) { return stored; }

  ONCHIP_INLINE static int narrow(float value) {
    // The last bit of a float near this one is worth 1.
    constexpr float kRounder = 0x1.8p23F;
    const int bits = std::bit_cast<int>(value);
    const int magnitude = bits & 0x7FFFFFFF;
    const int bounded = magnitude > 0x7F800000 ? 0 : min(magnitude, std::bit_cast<int>(127.0F)) | (bits ^ magnitude);
    return std::bit_cast<int>(std::bit_cast<float>(bounded) + kRounder) - std::bit_cast<int>(kRounder);
  }

  ONCHIP_INLINE static Floats load_vector(const int8_t* from) {
    return stdx::static_simd_cast<Floats>(Ints(from, stdx::element_aligned));
  }

  ONCHIP_INLINE static void store_vector(Floats values, int8_t* to) { store_lane_by_lane<Int8>(values, to); }
};

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
