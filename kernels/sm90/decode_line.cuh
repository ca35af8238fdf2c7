// The line of decode_work.h. Every block adds up the batch's lengths for itself, which costs less than a kernel that
// did it once.
#pragma once

#include "ptx/control.cuh"
#include "sm90/decode_work.h"

namespace onchip {

class Line {
 public:
  struct Place {
    int sequence, start;
  };

  // The whole block calls this. Each thread measures some neighbouring sequences.
  ONCHIP_INLINE Line(const DecodeWork& work, int (&ends_in_warp)[kWarps][32])
      : work_(work), each_(ceil_div<u32>(work.sequences.count, 32 * kWarps)) {
    int own = 0;
    for_own_sequences([&](const DecodeSequence& sequence, int) { own += sequence.stretch * work.sets; });
    const int end_in_warp = ptx::running_sum(own);
    ends_in_warp[threadIdx.x / 32][ptx::lane()] = end_in_warp;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == threadIdx.x / 32) own_start_ = length_ + end_in_warp - own;
      ends_[warp] = length_ + ends_in_warp[warp][ptx::lane()];
      length_ += ends_in_warp[warp][31];
    }
  }

  ONCHIP_INLINE int length() const { return length_; }
  ONCHIP_INLINE int share() const { return work_.crews.ceil(length_); }

  // A sequence that starts at this point or shortly before.
  ONCHIP_INLINE Place find(int point) const {
    int threads = 0, start = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (ends_[warp] <= point) ++threads, start = ends_[warp];
    }
    return {__reduce_add_sync(ptx::kAllLanes, threads) * each_, __reduce_max_sync(ptx::kAllLanes, start)};
  }

  ONCHIP_INLINE void write_lists(PartList* lists) const {
    int start = own_start_;
    for_own_sequences([&](const DecodeSequence& sequence, int index) {
#pragma unroll 1
      for (int set = 0; set < work_.sets; ++set)
        lists[index * work_.sets + set] = work_.list(sequence, start, share(), set);
      start += sequence.stretch * work_.sets;
    });
  }

 private:
  template <typename Visit>
  ONCHIP_INLINE void for_own_sequences(Visit visit) const {
    const int first = threadIdx.x * each_;
#pragma unroll 1
    for (int i = first; i < lesser(first + each_, work_.sequences.count); ++i) visit(work_.at(i), i);
  }

  const DecodeWork& work_;
  int each_;
  int own_start_;
  int ends_[kWarps];
  int length_ = 0;
};

}  // namespace onchip
