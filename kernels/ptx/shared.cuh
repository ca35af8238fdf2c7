// Shared-memory addresses, ldmatrix and stmatrix.
#pragma once

#include "ptx/control.cuh"

namespace onchip::ptx {

ONCHIP_INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Four matrices of 16-bit elements. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
ONCHIP_INLINE void load_matrices(u32* to, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

ONCHIP_INLINE void load_matrices_transposed(u32* to, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

inline constexpr bool kHasStmatrix = __CUDA_ARCH__ >= 900;

ONCHIP_INLINE void store_shared_word(u32 address, u32 x) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(x) : "memory");
}

ONCHIP_INLINE void store_matrices(u32 row_address, const u32* from) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
#else
  // Lane l holds word l % 4 of row l / 4 of each matrix.
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    store_shared_word(__shfl_sync(kAllLanes, row_address, 8 * i + lane() / 4) + lane() % 4 * 4, from[i]);
  }
  __syncwarp();
#endif
}

// For Hopper kernels only.
ONCHIP_INLINE void store_matrices_transposed(u32 row_address, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

ONCHIP_INLINE void store_shared_floats(u32 address, const float* x) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}

ONCHIP_INLINE void store_shared_8_bytes(u32 address, uint2 x) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(x.x), "r"(x.y) : "memory");
}

ONCHIP_INLINE void store_shared_16_bytes(u32 address, const u32 (&x)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

ONCHIP_INLINE uint4 load_shared_16_bytes(u32 address) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address)
               : "memory");
  return x;
}

// A proxy fence: puts wgmma and TMA after the accesses that this thread made, or has learnt of through a barrier.
ONCHIP_INLINE void publish_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace onchip::ptx
