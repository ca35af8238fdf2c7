// Thread block clusters: CTAs on neighbouring SMs that reach each other's shared memory.
#pragma once

#include "ptx/tma.cuh"

namespace onchip::ptx {

// All threads of the cluster call this.
ONCHIP_INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// One arrival for a whole warp, on this barrier in each CTA.
template <int kCtas>
ONCHIP_INLINE void arrive_in_cluster(Barrier& barrier) {
  if constexpr (kCtas == 1) {
    barrier.arrive_as_warp();
  } else {
    asm volatile(
        "{.reg .pred p; .reg .b32 rank, to; mov.u32 rank, %%laneid; setp.lt.u32 p, rank, %1;"
        "min.u32 rank, rank, %1 - 1; mapa.shared::cluster.u32 to, %0, rank;"
        " @p mbarrier.arrive.shared::cluster.b64 _, [to];}" ::"r"(barrier.address()),
        "n"(kCtas)
        : "memory");
  }
}

// Like load_box, but the box and its bytes arrive at the same addresses in each CTA.
template <int kCtas>
ONCHIP_INLINE void multicast_box(u32 to, const TensorMap& map, Corner at, Barrier& done, Eviction eviction) {
  if constexpr (kCtas == 1) {
    load_box(to, map, at, done, eviction);
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
        "l"(&map), "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.origin), "r"(done.address()),
        "h"(static_cast<u16>((1 << kCtas) - 1)), "l"(static_cast<u64>(eviction))
        : "memory");
  }
}

}  // namespace onchip::ptx
