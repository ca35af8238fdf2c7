// Bounds on what a load of integers or bools gives, for whole intervals of indices.
#pragma once

#include "common/function/operations.cuh"

namespace onchip::function {

// It reads a few elements, or a run along the side kSummarised, or that run's part of the tensor's summary.
template <int kDtype, int kRank, int kSummarised>
ONCHIP_INLINE Interval bounds_of_load(const Tensor& tensor, const Interval (&indices)[kMostSides]) {
  constexpr int kMostScattered = 16, kMostRefined = 256, kMostInRun = 2048;
  Interval all = Interval::none(), run{};
  int counts[kMostSides], volume = 1;
  i64 first = 0, line = 0;
  bool is_run = kSummarised >= 0;
#pragma unroll
  for (int side = 0; side < kRank; ++side) {
    const IndexedPart part = IndexedPart::of(indices[side], tensor.sizes[side]);
    if (part.is_empty()) return {0, 0};
    if (part.strays) all = {0, 0};
    counts[side] = tensor.strides[side] == 0 ? 1 : min<i64>(part.inside.most - part.inside.least, kMostScattered) + 1;
    volume *= counts[side];
    first += part.inside.least * tensor.strides[side];
    if (side == kSummarised) {
      run = part.inside;
    } else {
      line = line * tensor.sizes[side] + part.inside.least;
      is_run &= counts[side] == 1;
    }
  }
  const auto join = [&](i64 offset) {
    const i64 value = read<kDtype>(tensor, offset, true);
    all = all.joined({value, value});
  };
  if (volume <= kMostScattered) {
#pragma unroll 1
    for (int number = 0; number < volume; ++number) {
      i64 offset = first;
#pragma unroll
      for (int side = 0, rest = number; side < kRank; rest = quotient(rest, counts[side++]))
        offset += static_cast<u32>(rest) % counts[side] * tensor.strides[side];
      join(offset);
    }
    return all;
  }
  const Interval unknown = kDtype == kBool ? Interval::any_bool() : Interval::any_integer();
  if (!is_run) return unknown;
  constexpr int kSide = max(kSummarised, 0);
  const i64 length = run.most - run.least + 1;
  if (tensor.summary != nullptr && length < kMostInRun * kSummaryGroup) {
    const Interval* const groups = tensor.summary + line * ceil_div<i64>(tensor.sizes[kSide], kSummaryGroup);
    Interval coarse = all;
#pragma unroll 4
    for (int group = run.least / kSummaryGroup; group <= run.most / kSummaryGroup; ++group)
      coarse = coarse.joined(groups[group]);
    // The outer groups may reach past the run, and over the edge of a document.
    const bool is_exact = coarse.is_point() || (run.least | length) % kSummaryGroup == 0;
    if (is_exact || length > kMostRefined) return coarse;
  }
  if (length > kMostInRun) return unknown;
#pragma unroll 8
  for (int step = 0; step < length; ++step) join(first + step * tensor.strides[kSide]);
  return all;
}

}  // namespace onchip::function
