// TMA, the Tensor Memory Accelerator: bulk copies between global and shared memory.
#pragma once

#include "ptx/cp_async.cuh"
#include "ptx/mbarrier.cuh"
#include "sm90/common/tensor_map.h"

namespace onchip::ptx {

// The corner of a box, fastest side first. What lies outside the tensor, also below 0, reads as zero.
struct Corner {
  int column, head, token, origin;
};

ONCHIP_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

ONCHIP_INLINE void load_box(u32 to, const TensorMap& map, Corner at, Barrier& done, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.origin), "r"(done.address()),
      "l"(static_cast<u64>(eviction))
      : "memory");
}

ONCHIP_INLINE void load_bytes(u32 to, const void* from, u32 bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(done.address())
               : "memory");
}

// Brings a box into L2.
ONCHIP_INLINE void prefetch_box(const TensorMap& map, Corner at, Eviction eviction) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(&map),
               "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.origin), "l"(static_cast<u64>(eviction)));
}

// Copies, or adds as float32, a run of shared memory to global memory.
ONCHIP_INLINE void send_floats(void* to, u32 from, u32 bytes, bool add) {
  if (add) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
                 : "memory");
  }
}

// Ends a batch of this thread's sends.
ONCHIP_INLINE void commit_sends() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the sources of all but the latest kPending batches may be overwritten.
template <int kPending>
ONCHIP_INLINE void wait_until_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

ONCHIP_INLINE void wait_until_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's ordinary accesses to global memory with TMA's.
ONCHIP_INLINE void fence_global_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace onchip::ptx
