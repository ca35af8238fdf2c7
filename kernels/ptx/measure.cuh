// What measuring needs: a clock, and loads that are served where we mean them to be.
#pragma once

#include "common/portable.h"

namespace onchip::ptx {

// The same on every SM, unlike their cycle counters.
ONCHIP_INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

ONCHIP_INLINE u32 load_past_l1(const u32* from) {
  u32 x;
  asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(x) : "l"(from) : "memory");
  return x;
}

ONCHIP_INLINE uint4 load_past_l1(const uint4* from) {
  uint4 x;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from)
               : "memory");
  return x;
}

// Never merged with a load of the same or a neighbouring word.
ONCHIP_INLINE u32 load_shared_word(u32 address) {
  u32 x;
  asm volatile("ld.volatile.shared.b32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
  return x;
}

}  // namespace onchip::ptx
