// Thread block clusters: CTAs on neighbouring SMs that reach each other's shared memory.
#pragma once

#include "ptx/tma.cuh"

namespace onchip::ptx {

// All threads of the cluster call this.
ONCHIP_INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The compiler cannot hoist this out of a loop, where it would hold a register.
ONCHIP_INLINE u32 cluster_rank() {
  u32 rank;
  asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// In a cluster of two, the other CTA's copy of a shared address. The next three take such addresses.
ONCHIP_INLINE u32 in_other_cta(u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(cluster_rank() ^ 1));
  return address;
}

ONCHIP_INLINE void arrive_at(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// These two report their bytes to the barrier, as TMA does.
ONCHIP_INLINE void send_word(u32 to, u32 word, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to), "r"(word),
               "r"(barrier)
               : "memory");
}

ONCHIP_INLINE void send_quad(u32 to, const float* x, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
               "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(barrier)
               : "memory");
}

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
