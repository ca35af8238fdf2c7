// A ring of shared-memory buffers between one producer and the consumer warps.
#pragma once

#include "common/buffers.cuh"
#include "common/cursor.cuh"
#include "ptx/control.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"

namespace onchip {

// Lives in shared memory.
template <int kStages>
class Pipeline {
 public:
  ONCHIP_INLINE void init(int consumer_warps, int producer_arrivals = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producer_arrivals);
      empty_[stage].init(consumer_warps);
    }
  }

  // Waits until the stage is free, and returns the barrier on which to report it filled.
  ONCHIP_INLINE ptx::Barrier& acquire(Cursor<kStages> at) {
    empty_[at.stage()].wait(at.parity() ^ 1);
    return full(at);
  }

  // The same for a stage that consumers release straight after loading from it. Their arrival does not wait for those
  // loads, which TMA could then overtake.
  ONCHIP_INLINE ptx::Barrier& acquire_after_loads(Cursor<kStages> at) {
    acquire(at);
    ptx::publish_shared_writes();
    return full(at);
  }

  ONCHIP_INLINE ptx::Barrier& full(Cursor<kStages> at) { return full_[at.stage()]; }

  ONCHIP_INLINE void wait(Cursor<kStages> at) { full_[at.stage()].wait(at.parity()); }

  // Every consumer warp calls this, once it has finished reading the stage.
  ONCHIP_INLINE void release(Cursor<kStages> at) { empty_[at.stage()].arrive_as_warp(); }
  ONCHIP_INLINE void release_alone(Cursor<kStages> at) { empty_[at.stage()].arrive(); }

 private:
  ptx::Barrier full_[kStages];   // the producer and its copies arrive; consumers wait
  ptx::Barrier empty_[kStages];  // one lane of each consumer warp arrives; the producer waits
};

// Ping-pong scheduling: warpgroups issue their products in turn, so that each does its softmax under the products of
// the others. Group g waits on named barrier 1 + g, and the group before it arrives there.
template <int kGroups, bool kEnabled>
class PingPong {
 public:
  ONCHIP_INLINE explicit PingPong(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  ONCHIP_INLINE void take() const {
    if constexpr (kEnabled) ptx::named_sync<256>(1 + group_);
  }

  ONCHIP_INLINE void pass() const {
    if constexpr (kEnabled) ptx::named_arrive<256>(group_ == kGroups - 1 ? 1 : 2 + group_);
  }

 private:
  int group_;
};

}  // namespace onchip
