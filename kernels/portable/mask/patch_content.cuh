// Runs a mask function on whole patches. A lane keeps four keys and a warp goes down the rows, so what depends on the
// key alone is computed once for several rows.
#pragma once

#include "common/mask_test.cuh"
#include "ptx/control.cuh"
#include "ptx/math.cuh"

namespace onchip {

inline constexpr int kRowsAtOnce = 4;
inline constexpr int kKeysAtOnce = 32 * StoredBits::kRowWords;

// What a lane gets of test_rows. The upper lanes have no row.
ONCHIP_INLINE int own_row() { return ptx::lane() / StoredBits::kRowWords; }
ONCHIP_INLINE int own_word() { return ptx::lane() % StoredBits::kRowWords; }

// For a whole warp. Each lane gets its own word of its own row, where rows lie `step` apart.
ONCHIP_INLINE u32 test_rows(const MaskTest<true>& test, int head, int first_row, int step, int first_key) {
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < kRowsAtOnce * StoredBits::kRowWords; ++i) {
    const int row = first_row + i / StoredBits::kRowWords * step;
    const int key = first_key + i % StoredBits::kRowWords * 32 + ptx::lane();
    const u32 votes = __ballot_sync(ptx::kAllLanes, test.function_keeps(head, row, key));
    if (ptx::lane() == i) own = votes;
  }
  return own & test.dense_bits(head, first_row + min(own_row(), kRowsAtOnce) * step, first_key + 32 * own_word());
}

// Lives in shared memory. Each thread brings a patch, and the CTA looks into those that their bounds leave undecided.
template <int kThreads>
class PatchClassifier {
 public:
  // The whole CTA calls this. patch_of(thread) gives a patch of at most `rows` rows, which counts only if it `exists`.
  template <typename PatchOf>
  ONCHIP_INLINE MaskContent run(const MaskTest<true>& test, bool exists, int rows, PatchOf patch_of) {
    const MaskContent bounds = exists ? test.bounds(patch_of(threadIdx.x)) : MaskContent{};
    // A group's rows are spread over the patch, and the groups are taken from both ends. So the first two, which have
    // its first and last row, show most partial patches to be so.
    const int groups = ceil_div(rows, kRowsAtOnce), first_groups = min(groups, 2);
    seen_[threadIdx.x] = 0;
#pragma unroll 1
    for (int round = 0; round < 2; ++round) {
      const int count = list_undecided(bounds.is_partial() && seen_[threadIdx.x] != kBoth);
      if (count == 0) break;
      const Range own = round == 0 ? Range{0, first_groups} : Range{first_groups, groups};
#pragma unroll 1
      for (int group = own.begin, place = threadIdx.x / 32;; place += kThreads / 32) {
        while (place >= count) place -= count, ++group;
        if (group >= own.end) break;
        const int owner = undecided_[place];
        if (round > 0 && ptx::uniform(ptx::lane() == 0 ? atomicOr(&seen_[owner], 0) : 0) == kBoth) continue;
        const u32 seen =
            look(test, test.clipped(patch_of(owner)), group % 2 == 0 ? group / 2 : groups - 1 - group / 2, groups);
        if (ptx::lane() == 0) atomicOr(&seen_[owner], seen);
      }
      __syncthreads();
    }
    const u32 seen = seen_[threadIdx.x];
    return bounds.is_partial() ? MaskContent{(seen & kKept) != 0, (seen & kHidden) != 0} : bounds;
  }

 private:
  static constexpr u32 kKept = 1, kHidden = 2, kBoth = 3;

  // Returns how many threads have such a patch.
  ONCHIP_INLINE int list_undecided(bool is_undecided) {
    if (threadIdx.x == 0) listed_ = 0;
    const int count = __syncthreads_count(is_undecided);
    if (count == 0) return 0;
    if (is_undecided) undecided_[atomicAdd(&listed_, 1)] = threadIdx.x;
    __syncthreads();
    return count;
  }

  static ONCHIP_INLINE u32 look(const MaskTest<true>& test, const MaskPatch& patch, int group, int groups) {
    const int first_row = patch.rows.begin + group;
    u32 seen = 0;
#pragma unroll 1
    for (int head = patch.heads.begin; head < patch.heads.end; ++head) {
#pragma unroll 1
      for (int key = patch.keys.begin; key < patch.keys.end; key += kKeysAtOnce) {
        const u32 kept = test_rows(test, head, first_row, groups, key);
        const bool has_row = own_row() < kRowsAtOnce && first_row + own_row() * groups < patch.rows.end;
        const u32 within = ptx::bit_run(0, has_row ? clamped(patch.keys.end - key - 32 * own_word(), 0, 32) : 0);
        seen |= ((kept & within) != 0 ? kKept : 0) | ((~kept & within) != 0 ? kHidden : 0);
      }
    }
    return __reduce_or_sync(ptx::kAllLanes, seen);
  }

  u32 seen_[kThreads];
  int undecided_[kThreads];
  int listed_;
};

}  // namespace onchip
