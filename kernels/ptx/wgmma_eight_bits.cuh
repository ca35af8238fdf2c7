// The shapes of wgmma that only attention in 8 bits needs. They lie apart to keep other kernels quick to compile.
#pragma once

#include "ptx/wgmma.cuh"

namespace onchip::ptx {

// These set accumulators. They are volatile, so that they stay where they are: under the product before.
template <int kBits>
ONCHIP_INLINE void preset(int& x) {
  asm volatile("mov.b32 %0, %1;" : "=r"(x) : "n"(kBits));
}

ONCHIP_INLINE void preset_four(int* x, u32 shared_address) {
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared_address));
}

// clang-format off
#define ONCHIP_FIRST_INTEGERS(a, b, c, e) "+r"(d[a]), "+r"(d[b]), "+r"(d[c]), "+r"(d[e])
#define ONCHIP_MORE_INTEGERS(a, b, c, e) , ONCHIP_FIRST_INTEGERS(a, b, c, e)

#define ONCHIP_D24(F, M) ONCHIP_D16(F, M) M(8, 9, 10, 11)
#define ONCHIP_D40(F, M) ONCHIP_D32(F, M) M(16, 17, 18, 19)
#define ONCHIP_D56(F, M) ONCHIP_D48(F, M) M(24, 25, 26, 27)
#define ONCHIP_D72(F, M) ONCHIP_D64(F, M) M(32, 33, 34, 35)
#define ONCHIP_D88(F, M) ONCHIP_D80(F, M) M(40, 41, 42, 43)
#define ONCHIP_D120(F, M) ONCHIP_D112(F, M) M(56, 57, 58, 59)
#define ONCHIP_D136(F, M) ONCHIP_D128(F, M) M(64, 65, 66, 67)

// For P V, with the columns that sum P.
#define ONCHIP_WGMMA_E4M3(N, I0, I1, I2, I3, I4, I5)                                                  \
  template <>                                                                                         \
  struct Wgmma<N> {                                                                                   \
    template <int, int>                                                                               \
    static ONCHIP_INLINE void run(float* d, const u32* a, u64 b, int add) {                           \
      ONCHIP_ISSUE(N, "k32.f32.e4m3.e4m3", I0, "{" ONCHIP_FIRST_NAMES(I1, I2, I3, I4) "}, %" #I5 ", p, 1, 1", \
                   "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                     \
    }                                                                                                 \
  };

#define ONCHIP_WGMMA_INT8(N, I0, I1, I2, I3, I4, I5)                                                  \
  template <>                                                                                         \
  struct Wgmma<N, true> {                                                                             \
    template <int, int>                                                                               \
    static ONCHIP_INLINE void run(int* d, const u32* a, u64 b, int add) {                             \
      ONCHIP_ISSUE_ON(INTEGERS, N, "k32.s32.s8.s8", I0, "{" ONCHIP_FIRST_NAMES(I1, I2, I3, I4) "}, %" #I5 ", p", \
                      "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                  \
    }                                                                                                 \
    template <int, int, int>                                                                          \
    static ONCHIP_INLINE void run(int* d, u64 a, u64 b, int add) {                                    \
      ONCHIP_ISSUE_ON(INTEGERS, N, "k32.s32.s8.s8", I0, "%" #I1 ", %" #I2 ", p", "r"(add), "l"(a), "l"(b)); \
    }                                                                                                 \
  };

ONCHIP_WGMMA_E4M3(24, 12, 13, 14, 15, 16, 17)
ONCHIP_WGMMA_E4M3(40, 20, 21, 22, 23, 24, 25)
ONCHIP_WGMMA_E4M3(56, 28, 29, 30, 31, 32, 33)
ONCHIP_WGMMA_E4M3(72, 36, 37, 38, 39, 40, 41)
ONCHIP_WGMMA_E4M3(88, 44, 45, 46, 47, 48, 49)
ONCHIP_WGMMA_E4M3(120, 60, 61, 62, 63, 64, 65)
ONCHIP_WGMMA_E4M3(136, 68, 69, 70, 71, 72, 73)

ONCHIP_WGMMA_INT8(24, 12, 13, 14, 15, 16, 17)
ONCHIP_WGMMA_INT8(80, 40, 41, 42, 43, 44, 45)
ONCHIP_WGMMA_INT8(112, 56, 57, 58, 59, 60, 61)
// clang-format on

// Integers have no such shape, so this takes two instructions. B must have the 128-byte swizzle.
template <>
struct Wgmma<104, true> {
  template <int... kAsForFloats, typename A>
  static ONCHIP_INLINE void run(int* d, A a, u64 b, int add) {
    Wgmma<80, true>::run<kAsForFloats...>(d, a, b, add);
    Wgmma<24, true>::run<kAsForFloats...>(d + 40, a, b + 80 * 128 / 16, add);
  }
};

}  // namespace onchip::ptx
