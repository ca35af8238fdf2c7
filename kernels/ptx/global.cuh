// Accesses to global memory with a given width or order.
#pragma once

#include "common/portable.h"

namespace onchip::ptx {

ONCHIP_INLINE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

ONCHIP_INLINE u32 load_acquire(const u32* from) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// Sees another SM's store, but orders nothing else.
ONCHIP_INLINE u32 load_relaxed(const u32* from) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

ONCHIP_INLINE float load_relaxed(const float* from) {
  return __uint_as_float(load_relaxed(reinterpret_cast<const u32*>(from)));
}

ONCHIP_INLINE void store_relaxed(u32* to, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// Issued where it stands, however much later its result is used.
ONCHIP_INLINE float load_early(const float* from) {
  float value;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(value) : "l"(from) : "memory");
  return value;
}

// Gives zeros, and reads nothing, unless `wanted`.
ONCHIP_INLINE uint4 load_16_bytes(const void* from, bool wanted) {
  uint4 x = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
  return x;
}

ONCHIP_INLINE uint2 load_8_bytes(const void* from, bool wanted) {
  uint2 x = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2];}"
               : "+r"(x.x), "+r"(x.y)
               : "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
  return x;
}

// For memory that does not change while the kernel runs, so the compiler may join equal loads. It gives 0, and reads
// nothing, unless `wanted`.
template <typename T>
ONCHIP_INLINE u32 load_constant(const T* from, bool wanted) {
  u32 x = 0;
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1];}"
      : "+r"(x)
      : "l"(from), "r"(static_cast<int>(wanted)), "n"(8 * static_cast<int>(sizeof(T))));
  return x;
}

ONCHIP_INLINE u64 load_constant(const u64* from, bool wanted) {
  u64 x = 0;
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u64 %0, [%1];}"
      : "+l"(x)
      : "l"(from), "r"(static_cast<int>(wanted)));
  return x;
}

// Brings its line into L2. Unlike TMA's prefetch, this does not hold the warp up.
ONCHIP_INLINE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Later loads will not be served by what earlier ones left in L1.
ONCHIP_INLINE void forget_loads() {
#if __CUDACC_VER_MAJOR__ >= 13 && __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

ONCHIP_INLINE void increment_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Returns the value before.
ONCHIP_INLINE u32 max_acquire(u32* word, u32 value) {
  asm volatile("atom.acquire.gpu.global.max.u32 %0, [%1], %0;" : "+r"(value) : "l"(word) : "memory");
  return value;
}

ONCHIP_INLINE void store_release(u64* to, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

ONCHIP_INLINE void add_float(float* to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

// These store, or with `add` add to what is there.
ONCHIP_INLINE void put_floats(void* to, bool add, float x) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; @p red.global.add.f32 [%0], %2; @!p st.global.f32 [%0], %2;}" ::"l"(to),
      "r"(static_cast<int>(add)), "f"(x)
      : "memory");
}

ONCHIP_INLINE void put_floats(void* to, bool add, float x, float y) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0;"
      "@p red.global.add.v2.f32 [%0], {%2, %3}; @!p st.global.v2.f32 [%0], {%2, %3};}" ::"l"(to),
      "r"(static_cast<int>(add)), "f"(x), "f"(y)
      : "memory");
#else
  put_floats(to, add, x);
  put_floats(static_cast<float*>(to) + 1, add, y);
#endif
}

// Adds four floats, stores them, or does neither. For Hopper kernels only.
ONCHIP_INLINE void put_quad(void* to, const float* x, bool add, bool store) {
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %1, 0; setp.ne.b32 q, %2, 0;"
      "@p red.global.add.v4.f32 [%0], {%3, %4, %5, %6}; @q st.global.v4.f32 [%0], {%3, %4, %5, %6};}" ::"l"(to),
      "r"(static_cast<int>(add)), "r"(static_cast<int>(store)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
      : "memory");
}

ONCHIP_INLINE void store_half(void* to, u16 x) { asm volatile("st.global.b16 [%0], %1;" ::"l"(to), "h"(x) : "memory"); }

// Marked as not to be read again, so that L2 gives it up first.
ONCHIP_INLINE void stream_16_bytes(void* to, uint4 x, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(static_cast<int>(wanted))
               : "memory");
}

}  // namespace onchip::ptx
