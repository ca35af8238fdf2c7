// Runs a mask function on whole patches. A lane keeps four keys and a warp goes down the rows, so what depends on the
// key alone is computed once for several rows.
#pragma once

#include "common/mask_test.cuh"
#include "ptx/control.cuh"

namespace onchip {

inline constexpr int kRowsAtOnce = 4;
inline constexpr int kKeysAtOnce = 32 * StoredBits::kRowWords;

// For a whole warp. Calls visit(row, word, kept) for the rows `first_row + row * step` and the keys from `first_key`
// on.
template <typename Visit>
ONCHIP_INLINE void test_rows(const MaskTest<true>& test, int head, int first_row, int step, int first_key,
                             Visit visit) {
#pragma unroll
  for (int row = 0; row < kRowsAtOnce; ++row) {
#pragma unroll
    for (int word = 0; word < StoredBits::kRowWords; ++word)
      visit(row, word, test.keeps(head, first_row + row * step, first_key + 32 * word + ptx::lane()));
  }
}

// Lives in shared memory. Each thread brings a patch, and the CTA looks into those that their bounds leave undecided.
template <int kThreads>
class PatchClassifier {
 public:
  // The whole CTA calls this. patch_of(thread) gives a patch of at most `rows` rows, which counts only if it `exists`.
  template <typename PatchOf>
  ONCHIP_INLINE MaskContent run(const MaskTest<true>& test, bool exists, int rows, PatchOf patch_of) {
    const MaskContent bounds = exists ? test.bounds(patch_of(threadIdx.x)) : MaskContent{};
    const int count = __syncthreads_count(bounds.is_partial());
    if (count == 0) return bounds;
    seen_[threadIdx.x] = 0;
    if (threadIdx.x == 0) listed_ = 0;
    __syncthreads();
    if (bounds.is_partial()) undecided_[atomicAdd(&listed_, 1)] = threadIdx.x;
    __syncthreads();
    // A group's rows are spread over the patch, so the first group shows most partial patches to be so.
    const int groups = ceil_div(rows, kRowsAtOnce);
#pragma unroll 1
    for (int group = 0, place = threadIdx.x / 32;; place += kThreads / 32) {
      while (place >= count) place -= count, ++group;
      if (group >= groups) break;
      const int owner = undecided_[place];
      if (ptx::uniform(ptx::lane() == 0 ? atomicOr(&seen_[owner], 0) : 0) == kBoth) continue;
      const u32 seen = look(test, test.clipped(patch_of(owner)), group, groups);
      if (ptx::lane() == 0) atomicOr(&seen_[owner], seen);
    }
    __syncthreads();
    const u32 own = seen_[threadIdx.x];
    return bounds.is_partial() ? MaskContent{(own & kKept) != 0, (own & kHidden) != 0} : bounds;
  }

 private:
  static constexpr u32 kKept = 1, kHidden = 2, kBoth = 3;

  static ONCHIP_INLINE u32 look(const MaskTest<true>& test, const MaskPatch& patch, int group, int groups) {
    const int first_row = patch.rows.begin + group;
    u32 seen = 0;
#pragma unroll 1
    for (int head = patch.heads.begin; head < patch.heads.end; ++head) {
#pragma unroll 1
      for (int key = patch.keys.begin; key < patch.keys.end; key += kKeysAtOnce) {
        test_rows(test, head, first_row, groups, key, [&](int row, int word, bool kept) {
          if (first_row + row * groups < patch.rows.end && key + 32 * word + ptx::lane() < patch.keys.end)
            seen |= kept ? kKept : kHidden;
        });
      }
    }
    return __reduce_or_sync(ptx::kAllLanes, seen);
  }

  u32 seen_[kThreads];
  int undecided_[kThreads];
  int listed_;
};

}  // namespace onchip
