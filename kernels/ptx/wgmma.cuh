// wgmma: D (64 x N, float32 or int32) = A (64 x K) B (K x N), plus D when asked. K is 32 bytes of elements.
#pragma once

#include "common/view.h"
#include "ptx/shared.cuh"

namespace onchip::ptx {

// Goes before the first product of a batch, after any other access to its registers.
ONCHIP_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Ends a batch.
ONCHIP_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the latest kPending batches may still be running.
template <int kPending>
ONCHIP_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving reads and writes of these registers across a fence or a wait.
template <int kCount>
ONCHIP_INLINE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
ONCHIP_INLINE void pin(int (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int kCount>
ONCHIP_INLINE void pin(u32* registers) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Tells the compiler that these accumulators are dead, because the next product overwrites them.
template <int kCount>
ONCHIP_INLINE void forget(float* registers) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(registers[i]));
}

// Goes after a loop whose products read their A operand from these registers. Up to CUDA 13.0, ptxas takes such
// registers for dead if the loop holds another product of the same shape, and overwrites them. A store that never
// happens is a use that it cannot overlook.
template <int kCount>
ONCHIP_INLINE void keep_alive(const u32* registers) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    asm volatile(
        "{.reg .pred p; .reg .b32 bytes; mov.u32 bytes, %%dynamic_smem_size; setp.eq.b32 p, bytes, 0;"
        "@p st.shared.v4.b32 [bytes], {%0, %1, %2, %3};}" ::"r"(registers[i]),
        "r"(registers[i + 1]), "r"(registers[i + 2]), "r"(registers[i + 3]));
  }
}

// What the descriptors take as `address16`, in a cluster of kCtas. There an address also holds its CTA's rank, which
// would spill into the descriptor's next field.
template <int kCtas>
ONCHIP_INLINE u32 operand_address(const void* operand) {
  u32 address = shared_address(operand);
  // Volatile, or the descriptors are hoisted out of loops and take all uniform registers.
  if constexpr (kCtas > 1) asm volatile("and.b32 %0, %0, 0xffffff;" : "+r"(address));
  return address / 16;
}

// Describes an operand in shared memory with the 128-byte swizzle and 1,024 bytes between groups of 8 rows.
// `address16` is its address over 16. A transposed operand wider than 64 continues `slab_bytes` further on.
ONCHIP_INLINE u64 wgmma_descriptor(u32 address16, u32 slab_bytes) {
  constexpr u64 kSwizzleAndGroupStride = u64{1} << 62 | u64{1024 / 16} << 32;
  return kSwizzleAndGroupStride | (address16 + (slab_bytes / 16 << 16));
}

// Likewise without a swizzle, in matrices of 8 rows of 16 bytes. The next 16 bytes of those rows lie `step_bytes`
// further on, and the next 8 rows `group_bytes`.
ONCHIP_INLINE u64 wgmma_plain_descriptor(u32 address16, u32 step_bytes, u32 group_bytes = 128) {
  return u64{group_bytes / 16} << 32 | (address16 + (step_bytes / 16 << 16));
}

// Wgmma<N>::run takes A from four registers or from a descriptor. An operand is "transposed" when its rows in shared
// memory run along the summed side, which 8 bits do not allow.
template <int kN, bool kIntegers = false>
struct Wgmma;

// Inline PTX needs every register spelt out and numbered, hence the macros.
// clang-format off
#define ONCHIP_FIRST_NAMES(a, b, c, e) "%" #a ", %" #b ", %" #c ", %" #e
#define ONCHIP_MORE_NAMES(a, b, c, e) ", " ONCHIP_FIRST_NAMES(a, b, c, e)
#define ONCHIP_FIRST_OPERANDS(a, b, c, e) "+f"(d[a]), "+f"(d[b]), "+f"(d[c]), "+f"(d[e])
#define ONCHIP_MORE_OPERANDS(a, b, c, e) , ONCHIP_FIRST_OPERANDS(a, b, c, e)

#define ONCHIP_ISSUE(N, KIND, ADD, REST, ...) ONCHIP_ISSUE_ON(OPERANDS, N, KIND, ADD, REST, __VA_ARGS__)
#define ONCHIP_ISSUE_ON(D, N, KIND, ADD, REST, ...)                                                   \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                          \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND                                            \
               " {" ONCHIP_D##N(ONCHIP_FIRST_NAMES, ONCHIP_MORE_NAMES) "}, " REST ";}"                \
               : ONCHIP_D##N(ONCHIP_FIRST_##D, ONCHIP_MORE_##D) : __VA_ARGS__)

#define ONCHIP_ISSUE_TYPED(N, ADD, REST, TRANSPOSES, ...)                                             \
  if constexpr (kDtype == kE4M3) ONCHIP_ISSUE(N, "k32.f32.e4m3.e4m3", ADD, REST, __VA_ARGS__);        \
  else if constexpr (kDtype == kBFloat16) ONCHIP_ISSUE(N, "k16.f32.bf16.bf16", ADD, REST TRANSPOSES, __VA_ARGS__); \
  else ONCHIP_ISSUE(N, "k16.f32.f16.f16", ADD, REST TRANSPOSES, __VA_ARGS__)

// I0 to I6 are the operand numbers that follow those of D.
#define ONCHIP_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                   \
  template <>                                                                                         \
  struct Wgmma<N> {                                                                                   \
    template <int kDtype, int kTransposeB>                                                            \
    static ONCHIP_INLINE void run(float* d, const u32* a, u64 b, int add) {                           \
      ONCHIP_ISSUE_TYPED(N, I0, "{" ONCHIP_FIRST_NAMES(I1, I2, I3, I4) "}, %" #I5 ", p, 1, 1", ", %" #I6, \
                         "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposeB)); \
    }                                                                                                 \
    template <int kDtype, int kTransposeA, int kTransposeB>                                           \
    static ONCHIP_INLINE void run(float* d, u64 a, u64 b, int add) {                                  \
      ONCHIP_ISSUE_TYPED(N, I0, "%" #I1 ", %" #I2 ", p, 1, 1", ", %" #I3 ", %" #I4,                   \
                         "r"(add), "l"(a), "l"(b), "n"(kTransposeA), "n"(kTransposeB));               \
    }                                                                                                 \
  };

#define ONCHIP_D8(F, M) F(0, 1, 2, 3)
#define ONCHIP_D16(F, M) ONCHIP_D8(F, M) M(4, 5, 6, 7)
#define ONCHIP_D32(F, M) ONCHIP_D16(F, M) M(8, 9, 10, 11) M(12, 13, 14, 15)
#define ONCHIP_D48(F, M) ONCHIP_D32(F, M) M(16, 17, 18, 19) M(20, 21, 22, 23)
#define ONCHIP_D64(F, M) ONCHIP_D48(F, M) M(24, 25, 26, 27) M(28, 29, 30, 31)
#define ONCHIP_D80(F, M) ONCHIP_D64(F, M) M(32, 33, 34, 35) M(36, 37, 38, 39)
#define ONCHIP_D96(F, M) ONCHIP_D80(F, M) M(40, 41, 42, 43) M(44, 45, 46, 47)
#define ONCHIP_D104(F, M) ONCHIP_D96(F, M) M(48, 49, 50, 51)
#define ONCHIP_D112(F, M) ONCHIP_D104(F, M) M(52, 53, 54, 55)
#define ONCHIP_D128(F, M) ONCHIP_D112(F, M) M(56, 57, 58, 59) M(60, 61, 62, 63)
#define ONCHIP_D144(F, M) ONCHIP_D128(F, M) M(64, 65, 66, 67) M(68, 69, 70, 71)
#define ONCHIP_D160(F, M) ONCHIP_D144(F, M) M(72, 73, 74, 75) M(76, 77, 78, 79)
#define ONCHIP_D176(F, M) ONCHIP_D160(F, M) M(80, 81, 82, 83) M(84, 85, 86, 87)
#define ONCHIP_D192(F, M) ONCHIP_D176(F, M) M(88, 89, 90, 91) M(92, 93, 94, 95)
#define ONCHIP_D208(F, M) ONCHIP_D192(F, M) M(96, 97, 98, 99) M(100, 101, 102, 103)
#define ONCHIP_D224(F, M) ONCHIP_D208(F, M) M(104, 105, 106, 107) M(108, 109, 110, 111)
#define ONCHIP_D240(F, M) ONCHIP_D224(F, M) M(112, 113, 114, 115) M(116, 117, 118, 119)
#define ONCHIP_D256(F, M) ONCHIP_D240(F, M) M(120, 121, 122, 123) M(124, 125, 126, 127)

ONCHIP_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
ONCHIP_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
ONCHIP_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
ONCHIP_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
ONCHIP_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
ONCHIP_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
ONCHIP_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
ONCHIP_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
ONCHIP_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
ONCHIP_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
ONCHIP_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
ONCHIP_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
ONCHIP_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
ONCHIP_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
ONCHIP_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
ONCHIP_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
ONCHIP_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
ONCHIP_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace onchip::ptx
