// Lanes, warp roles and their registers, named barriers, and PDL.
#pragma once

#include "common/portable.h"

namespace onchip::ptx {

inline constexpr u32 kAllLanes = ~0U;

ONCHIP_INLINE int lane() { return threadIdx.x % 32; }

// lane(), but the compiler cannot hoist what is computed from it out of a loop, where it would hold registers.
ONCHIP_INLINE int lane_here() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

// Likewise threadIdx.x.
ONCHIP_INLINE u32 thread_here() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < 1024);
  return thread;
}

// Gives 0, but ptxas cannot know that until x[0] to x[3] are computed. Adding it to an address keeps a load from being
// hoisted, which would spill.
ONCHIP_INLINE int zero_after(const float* x) {
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return __float_as_uint(x[0]) & __float_as_uint(x[1]) & __float_as_uint(x[2]) & __float_as_uint(x[3]) & bytes >> 24;
}

// For a value that is the same in every lane: tells the compiler so, which then keeps it in a uniform register.
ONCHIP_INLINE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Joins this lane's value with those of all lanes before it.
template <typename T, typename Join>
ONCHIP_INLINE T inclusive_scan(T x, Join join) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, x, distance);
    if (lane() >= distance) x = join(x, earlier);
  }
  return x;
}

// True in one lane of the warp. This and setmaxnreg are for Hopper kernels only.
ONCHIP_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kRegisters>
ONCHIP_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ONCHIP_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Named barriers. Number 0 belongs to __syncthreads().
template <int kThreads>
ONCHIP_INLINE void named_sync(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

template <int kThreads>
ONCHIP_INLINE void named_arrive(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

// Under programmatic dependent launch (PDL) a kernel starts before the previous one ends, so this goes before its first
// access to global memory. Older GPUs have no PDL.
ONCHIP_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

ONCHIP_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace onchip::ptx
