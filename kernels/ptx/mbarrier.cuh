// mbarrier, as Hopper has it.
#pragma once

#include "ptx/shared.cuh"

namespace onchip::ptx {

// Lives in shared memory. A phase ends when all its arrivals, and all the bytes that they told it to expect, are in.
class Barrier {
 public:
  ONCHIP_INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  ONCHIP_INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // One arrival for a whole warp. A branch around arrive() would cost the caller its uniform registers.
  ONCHIP_INLINE void arrive_as_warp() {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address())
        : "memory");
  }

  ONCHIP_INLINE void arrive_as_warp_if(bool wanted) {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address()),
        "r"(static_cast<int>(wanted))
        : "memory");
  }

  // Keeps the phase from ending until this thread's cp.async copies are in. It is no arrival.
  ONCHIP_INLINE void await_own_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  ONCHIP_INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
  ONCHIP_INLINE void wait(u32 parity) {
#if ONCHIP_DEBUG
    // Traps after two seconds, so that a deadlock is an error and not a hang. A CTA that is preempted may resume on
    // another SM, so an SM's own clock would not do.
    asm volatile(
        "{.reg .pred p; .reg .u64 start, now; mov.u64 start, %%globaltimer;"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;"
        "mov.u64 now, %%globaltimer; sub.u64 now, now, start; setp.lt.u64 p, now, 2000000000; @p bra again; trap; "
        "done:}" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
#endif
  }

  ONCHIP_INLINE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

// Lets TMA see initialised barriers. Goes before the CTA's first __syncthreads().
ONCHIP_INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace onchip::ptx
