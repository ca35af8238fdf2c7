// Heads wider than 256 run on clusters of two CTAs, which take the same tiles and half of the channels each. Each
// computes a part of every score, and they swap these parts through distributed shared memory.
#pragma once

#include "ptx/cluster.cuh"

namespace onchip {

template <int kHalves>
ONCHIP_INLINE int own_half() {
  return kHalves > 1 ? ptx::cluster_rank() : 0;
}

// Ends a kernel's set-up. Nothing may reach a CTA before its barriers exist.
template <int kHalves>
ONCHIP_INLINE void sync_halves() {
  __syncthreads();
  if constexpr (kHalves > 1) ptx::cluster_sync();
}

// Lives in shared memory, and serves the two consumer warpgroups that follow the producer's. A warp swaps with the warp
// of its number. It has an inbox of kStride bytes, which it may use for something else from receive() until the next
// open(). Addresses are worked out anew each time, because consumers have no registers to hold them.
template <int kBytes, int kStride>
class ScoreSwap {
 public:
  ONCHIP_INLINE void init() {
    for (Barriers& group : groups_) group.opened.init(4), group.arrived.init(4);
  }

  ONCHIP_INLINE void open() {
    Barriers& own = of(ptx::thread_here());
    const u32 opened = ptx::in_other_cta(own.opened.address());
    if (ptx::elect_one()) {
      own.arrived.arrive_expecting(kBytes);
      ptx::arrive_at(opened);
    }
    __syncwarp();
  }

  // `at` is a place in the first warp's inbox.
  template <int kCount>
  ONCHIP_INLINE void send(const float (&part)[kCount], const void* at, u32 parity) {
    const u32 thread = ptx::thread_here();
    const u32 to = ptx::in_other_cta(place(at, thread)), arrived = ptx::in_other_cta(of(thread).arrived.address());
    of(thread).opened.wait(parity);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) ptx::send_quad(to + 128 * i, part + i, arrived);
  }

  // Addition commutes, so both halves get the same bits.
  template <int kCount>
  ONCHIP_INLINE void receive(float (&sum)[kCount], const void* at, u32 parity) {
    const u32 thread = ptx::thread_here();
    const u32 from = place(at, thread);
    of(thread).arrived.wait(parity);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint4 other = ptx::load_shared_16_bytes(from + 128 * i);
      const u32 words[] = {other.x, other.y, other.z, other.w};
      for (int j = 0; j < 4; ++j) sum[i + j] += __uint_as_float(words[j]);
    }
  }

 private:
  struct Barriers {
    ptx::Barrier opened;   // the other CTA's warps arrive; ours wait before they send
    ptx::Barrier arrived;  // our warps arrive, and expect the other's bytes
  };

  // The vote shows the compiler that the waits are uniform, or it takes the caller's loop for divergent.
  ONCHIP_INLINE Barriers& of(u32 thread) { return groups_[__any_sync(ptx::kAllLanes, thread >= 256)]; }

  static ONCHIP_INLINE u32 place(const void* at, u32 thread) {
    return ptx::shared_address(at) + (thread / 32 - 4) * kStride + thread % 32 * 16;
  }

  Barriers groups_[2];
};

// Lives in shared memory. The first CTA's scheduler draws the tickets of both, each when the second's has asked.
template <int kHalves>
class TicketRelay {
 public:
  ONCHIP_INLINE void init() {
    heard_.init(1);
    parity_ = 0;
  }

  // One thread of each CTA calls this.
  template <typename Draw>
  ONCHIP_INLINE int next_ticket(Draw draw) {
    const u32 other = ptx::in_other_cta(heard_.address());
    const u32 parity = parity_;
    parity_ ^= 1;
    if (ptx::cluster_rank() == 0) {
      const int ticket = draw();
      heard_.wait(parity);
      ptx::send_word(ptx::in_other_cta(ptx::shared_address(&ticket_)), ticket, other);
      return ticket;
    }
    heard_.arrive_expecting(sizeof ticket_);
    ptx::arrive_at(other);
    heard_.wait(parity);
    return ticket_;
  }

 private:
  ptx::Barrier heard_;  // in the first CTA the question, and in the second the answer
  int ticket_;
  u32 parity_;
};

template <>
class TicketRelay<1> {
 public:
  ONCHIP_INLINE void init() {}

  template <typename Draw>
  ONCHIP_INLINE int next_ticket(Draw draw) {
    return draw();
  }
};

}  // namespace onchip
