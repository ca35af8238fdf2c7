// cp.async: copies from global to shared memory that hold no registers.
#pragma once

#include "common/portable.h"

namespace onchip::ptx {

// What L2 should do with the lines, encoded as createpolicy would on Hopper. kFirst is for data that is read once.
enum class Eviction : u64 { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

// Reads only the first `bytes`, and writes zeros for the rest. Both addresses are multiples of 16.
ONCHIP_INLINE void copy_up_to_16_bytes(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

ONCHIP_INLINE void copy_16_bytes_or_zeros(u32 to, const void* from, bool wanted, [[maybe_unused]] Eviction eviction) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3;}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(wanted)), "l"(static_cast<u64>(eviction))
      : "memory");
#else
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
#endif
}

// Writes zero if `from` is null.
ONCHIP_INLINE void copy_word_or_zero(u32 to, const void* from) {
  asm volatile("{.reg .pred p; setp.eq.b64 p, %1, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(to), "l"(from)
               : "memory");
}

ONCHIP_INLINE void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only the latest kPending groups may still be under way.
template <int kPending>
ONCHIP_INLINE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for all of this thread's copies.
ONCHIP_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace onchip::ptx
