// What a call's dense mask and mask function keep, of which either may be absent. Main loops read bits instead, and
// only in the blocks that the mask cuts: see mask_bits.cuh.
#pragma once

#include "common/block_lists.h"
#include "common/function/argument.cuh"

namespace onchip {

template <bool kHasFunction>
struct MaskTest {
  const PreparedMask& dense;
  const function::Values& values;
  const Sequence& sequence;

  ONCHIP_INLINE bool function_keeps(int head, int row, int key) const {
    return !kHasFunction || function::keeps(values, function::Site::of(sequence, head, row, key));
  }

  ONCHIP_INLINE bool keeps(int head, int row, int key) const {
    const bool kept = dense.words == nullptr || dense.keeps(dense.layout.plane(sequence.index, head), row, key);
    return kept & function_keeps(head, row, key);
  }

  // In these two, bit i keeps key `first_key + i`. Without a function, the dense mask must be present.
  ONCHIP_INLINE u32 dense_bits(int head, int row, int first_key) const {
    if (kHasFunction && dense.words == nullptr) return ~0U;
    return dense.bits_from(dense.row(dense.layout.plane(sequence.index, head), row), first_key);
  }

  // The loop is not unrolled, and so needs few registers.
  template <int kCount>
  ONCHIP_INLINE u32 bits(int head, int row, int first_key) const {
    u32 all = dense_bits(head, row, first_key);
#pragma unroll 1
    for (int i = 0; kHasFunction && i < kCount; ++i) all &= ~(u32{!function_keeps(head, row, first_key + i)} << i);
    return all;
  }

  // The part of a patch that lies within the sequence.
  ONCHIP_INLINE MaskPatch clipped(MaskPatch patch) const {
    patch.rows = {max(patch.rows.begin, 0), min(patch.rows.end, sequence.lengths.queries)};
    patch.keys = {max(patch.keys.begin, 0), min(patch.keys.end, sequence.lengths.keys)};
    return patch;
  }

  // What a patch may hold, without a look at each pair. Under a dense mask it has at most 992 keys.
  ONCHIP_INLINE MaskContent bounds(const MaskPatch& patch) const {
    MaskContent all{true, false};
    if (!kHasFunction || dense.words != nullptr) all = dense.content(sequence.index, patch);
    if constexpr (kHasFunction) {
      const MaskContent own = bounds_of_function(clipped(patch));
      all = {all.kept && own.kept, all.hidden || own.hidden};
    }
    return all;
  }

 private:
  ONCHIP_INLINE MaskContent bounds_of_function(const MaskPatch& patch) const {
    if (patch.rows.size() == 0 || patch.keys.size() == 0) return {};
    const auto interval = [](Range range, int shift = 0) {
      return Interval{range.begin + shift, range.end - 1 + shift};
    };
    MaskContent all;
#pragma unroll 1
    for (int head = patch.heads.begin; head < patch.heads.end; ++head) {
      const Interval kept = function::bounds_of_keeps(values, {{sequence.index, sequence.index},
                                                               {head, head},
                                                               interval(patch.rows),
                                                               interval(patch.rows, sequence.lengths.position(0)),
                                                               interval(patch.keys)});
      all = all.joined({kept.most != 0, kept.least == 0});
    }
    return all;
  }
};

// For an attention kernel.
template <bool kHasFunction, typename Params>
ONCHIP_INLINE MaskTest<kHasFunction> mask_test(const Params& params, const Sequence& sequence) {
  return {params.masks.mask, function_values(params), sequence};
}

}  // namespace onchip
