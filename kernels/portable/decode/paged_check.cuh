// Fills with NaN the results of a long sequence whose length, offsets or pages are out of range. The forward kernel
// reads zeros in place of what does not exist, and that must not pass for an answer.
#pragma once

#include "common/element.cuh"
#include "portable/decode/params.h"
#include "ptx/control.cuh"

namespace onchip {

// A CTA takes one sequence. Under PDL it reads while the previous kernel still runs, and writes after that has ended.
ONCHIP_INLINE void check_sequence(const DecodeCombineParams& params, int index) {
  const Sequence sequence = params.work.sequences.at(index);
  const Lengths lengths = sequence.lengths;
  const Pages& pages = params.pages;
  bool bad = false;
  if (lengths.queries > 0 && !params.work.takes(lengths)) {
    const Range keys = params.work.visibility.keys_of_any({0, lengths.queries}, lengths);
    const int end = keys.size() > 0 ? pages.size.ceil(keys.end) : 0;
    bad = !params.work.sequences.is_sound(index);
#pragma unroll 4
    for (int entry = pages.size.floor(keys.begin) + threadIdx.x; entry < end; entry += blockDim.x) {
      bad |= pages.checked(pages.entry(index, entry)) < 0;
    }
  }
  bad = __syncthreads_or(bad);
  if (!bad && index > 0) return;
  ptx::wait_for_previous_kernel();  // at least one CTA must, so that the next kernel's wait covers the previous one
  for (i64 row = threadIdx.x; bad && row < i64{lengths.queries} * params.heads; row += blockDim.x) {
    RowIndex at = RowIndex::of(row, lengths.queries, params.heads);
    at.batch = sequence.q_origin;
    spoil_row(params.out, params.lse, at, params.dim);
  }
}

}  // namespace onchip
