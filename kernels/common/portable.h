// Lets one header serve the host compiler and NVRTC, which has no standard library.
#pragma once

#ifdef __CUDACC__
#define ONCHIP_INLINE __device__ __forceinline__
#define ONCHIP_CONSTEXPR __device__ __forceinline__ constexpr
#else
// Always inlined: the CPU backend includes these headers once for each instruction set, and an out-of-line copy built
// for a wide set could be the one that the linker keeps.
#define ONCHIP_INLINE __attribute__((always_inline)) inline
#define ONCHIP_CONSTEXPR __attribute__((always_inline)) constexpr
#endif

namespace onchip {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long;  // the type of int64_t on 64-bit Linux

// Each kernel has one config struct, with a kKernel member. The JIT defines ONCHIP_CONFIG as the struct's initialiser.
struct KernelId {
  const char* name;  // of the extern "C" function, after "onchip_"
  const char* file;
  // Prefers shared memory to L1. An SM must be idle to change that, so kernels that run side by side must agree.
  bool most_shared = false;
};

// Stands for an enum in that initialiser.
struct AnyEnum {
  int value;

  template <typename T>
  ONCHIP_CONSTEXPR operator T() const {  // NOLINT(google-explicit-constructor)
    return static_cast<T>(value);
  }
};

template <bool kFirst, typename First, typename Second>
struct Either {
  using Type = First;
};

template <typename First, typename Second>
struct Either<false, First, Second> {
  using Type = Second;
};

inline constexpr float kLog2e = 1.4426950408889634F;
inline constexpr float kNaN = __builtin_bit_cast(float, 0x7fc00000);
inline constexpr float kMinusInfinity = __builtin_bit_cast(float, 0xff800000);
inline constexpr float kLn2 = 0.6931471805599453F;

template <typename T>
ONCHIP_CONSTEXPR T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
ONCHIP_CONSTEXPR T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
ONCHIP_CONSTEXPR T clamped(T x, T low, T high) {
  return min(max(x, low), high);
}

template <typename T>
ONCHIP_CONSTEXPR T ceil_div(T x, T step) {
  return (x + step - 1) / step;
}

template <typename T>
ONCHIP_CONSTEXPR T round_up(T x, T step) {
  return ceil_div(x, step) * step;
}

}  // namespace onchip
