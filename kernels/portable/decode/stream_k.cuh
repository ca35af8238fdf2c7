// Lays out the stream-K work of work.h. Every CTA adds up the batch's lengths for itself, which costs less than a
// kernel that did it once. The result lives in shared memory, since the main loop needs the registers.
#pragma once

#include "portable/decode/queries.cuh"
#include "ptx/control.cuh"

namespace onchip {

class StreamK {
 public:
  struct Place {
    int sequence, start;
  };

  struct Shared {
    int ends_in_warp[kWarps][32];
    DecodeSequence sequences[32];  // of a small batch
  };

  // The whole CTA calls this. Each thread adds up the costs of some neighbouring sequences.
  ONCHIP_INLINE StreamK(const DecodeWork& work, Shared& shared) : work_(work), shared_(shared) {
    int own = 0;
    for_own_sequences([&](const DecodeSequence& sequence, int index) {
      own += sequence.cost * work.sets;
      if (is_small()) shared.sequences[index] = sequence;
    });
    shared.ends_in_warp[threadIdx.x / 32][ptx::lane()] = ptx::inclusive_scan(own, [](int a, int b) { return a + b; });
    __syncthreads();
  }

  ONCHIP_INLINE bool is_small() const { return work_.sequences.count <= 32; }
  ONCHIP_INLINE int length() const { return ptx::uniform(start_of_warp(kWarps)); }
  ONCHIP_INLINE int per_worker() const { return work_.workers.ceil(length()); }

  // All lanes of a warp must pass the same index.
  ONCHIP_INLINE DecodeSequence at(int index) const {
    using ptx::uniform;
    const auto [own, keys, steps, cost] = is_small() ? shared_.sequences[index] : work_.at(index);
    return {{index, uniform(own.q_origin), 0, {uniform(own.lengths.queries), uniform(own.lengths.keys)}},
            {uniform(keys.begin), uniform(keys.end)},
            uniform(steps),
            uniform(cost)};
  }

  // A sequence that starts at this point or shortly before.
  ONCHIP_INLINE Place find(int point) const {
    int threads = 0, start = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const int end = start_of_warp(warp) + shared_.ends_in_warp[warp][ptx::lane()];
      if (end <= point) ++threads, start = end;
    }
    return {ptx::uniform(__reduce_add_sync(ptx::kAllLanes, threads)) * each(),
            ptx::uniform(__reduce_max_sync(ptx::kAllLanes, start))};
  }

  // Whether the lengths are still those that it was made from. Only a small batch can tell.
  ONCHIP_INLINE bool still_holds() const {
    if (!is_small()) return false;
    const int index = min(ptx::lane_here(), work_.sequences.count - 1);
    const Sequence now = work_.sequences.at(index), &then = shared_.sequences[index].sequence;
    return __all_sync(ptx::kAllLanes, (now.q_origin == then.q_origin) & (now.lengths.queries == then.lengths.queries) &
                                          (now.lengths.keys == then.lengths.keys));
  }

  // The last CTA has the least to do, so it lists the parts. decode_combine reads the lists as soon as it starts.
  static ONCHIP_INLINE bool cta_lists_parts() { return blockIdx.x == gridDim.x - 1; }

  // Every warp of the CTA must call this once, because it holds a barrier.
  ONCHIP_INLINE void publish(PartList* lists) const {
    if (!cta_lists_parts()) return;
    const int warp = threadIdx.x / 32, lane = ptx::lane_here();
    const int each_worker = per_worker();
    int start = start_of_warp(warp) + (lane > 0 ? shared_.ends_in_warp[warp][lane - 1] : 0);
    for_own_sequences([&](const DecodeSequence& sequence, int index) {
#pragma unroll 1
      for (int set = 0; set < work_.sets; ++set) {
        lists[index * work_.sets + set] = work_.list(sequence, start, each_worker, set);
      }
      start += sequence.cost * work_.sets;
    });
    __threadfence();
    ptx::named_sync<32 * kWarps>(15);
    ptx::let_next_kernel_start();
  }

 private:
  ONCHIP_INLINE int each() const { return ceil_div<u32>(work_.sequences.count, 32 * kWarps); }

  ONCHIP_INLINE int start_of_warp(int warp) const {
    int start = 0;
#pragma unroll
    for (int earlier = 0; earlier < kWarps; ++earlier) start += earlier < warp ? shared_.ends_in_warp[earlier][31] : 0;
    return start;
  }

  template <typename Visit>
  ONCHIP_INLINE void for_own_sequences(Visit visit) const {
    const int first = (threadIdx.x / 32 * 32 + ptx::lane_here()) * each();
#pragma unroll 1
    for (int i = first; i < min(first + each(), work_.sequences.count); ++i) visit(work_.at(i), i);
    __syncwarp();
  }

  const DecodeWork& work_;
  const Shared& shared_;
};

}  // namespace onchip
