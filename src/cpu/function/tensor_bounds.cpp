#include "cpu/function/tensor_bounds.hpp"

#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

constexpr i64 kGroup = 32;
// Their summary takes 33 MB.
constexpr double kMostSummarised = 0x1p26;
// What a bound may cost: the runs of a box that are looked at one by one, and the elements read without a summary.
constexpr i64 kMostRuns = 64;
constexpr i64 kMostRead = 256;

template <typename Stored>
Interval interval_of_elements(const Stored* first, i64 count, i64 stride) {
  Stored least = *first;
  Stored most = *first;
  for (i64 at = 1; at < count; ++at) {
    least = min(least, first[at * stride]);
    most = max(most, first[at * stride]);
  }
  return {least, most};
}

}  // namespace

TensorBounds::TensorBounds(const onchip_tensor& tensor, double most_elements)
    : tensor_(tensor),
      rank_(max(tensor.rank, 1)),
      unknown_(tensor.dtype == ONCHIP_BOOL ? Interval::any_bool() : Interval::any_integer()) {
  double elements = 1;
  for (int side = 0; side < tensor.rank; ++side) {
    sizes_[side] = tensor.strides[side] == 0 ? min<i64>(tensor.shape[side], 1) : tensor.shape[side];
    elements *= static_cast<double>(sizes_[side]);
  }
  is_countable_ = elements < 0x1p62;
  if (loaded_type(tensor.dtype) == ONCHIP_VALUE_REAL || elements > min(most_elements, kMostSummarised)) return;
  for (auto count = static_cast<i64>(elements) / kGroup; count > 0; count /= kGroup) {
    stop_if_cancelled();
    std::vector<Interval> level(count, Interval::none());
    for (i64 entry = 0; entry < count; ++entry) {
      if (levels_.empty()) level[entry] = read(entry * kGroup, (entry + 1) * kGroup);
      for (i64 at = 0; !levels_.empty() && at < kGroup; ++at) {
        level[entry] = level[entry].joined(levels_.back()[entry * kGroup + at]);
      }
    }
    levels_.push_back(std::move(level));
  }
}

Interval TensorBounds::of(const Indices& indices) const {
  if (!is_countable_) return unknown_;
  Indices box{};
  Interval outside = Interval::none();
  for (int side = 0; side < tensor_.rank; ++side) {
    const IndexedPart part = IndexedPart::of(indices[side], tensor_.shape[side]);
    if (part.is_empty()) return {0, 0};
    if (part.strays) outside = {0, 0};
    if (sizes_[side] > 1) box[side] = part.inside;
  }
  return of_box(box, 0).joined(outside);
}

i64 TensorBounds::place_of(const Indices& box, i64 Interval::*end) const {
  i64 place = 0;
  for (int side = 0; side < rank_; ++side) place = place * sizes_[side] + box[side].*end;
  return place;
}

// A box of few runs is taken run by run. Otherwise all that lies between its first and last element stands for it.
Interval TensorBounds::of_box(Indices box, int first_side) const {
  i64 runs = 1;
  for (int side = first_side; side < rank_ - 1; ++side) runs *= box[side].most - box[side].least + 1;
  if (runs == 1 || runs > kMostRuns) {
    return of_places(place_of(box, &Interval::least), place_of(box, &Interval::most) + 1);
  }
  Interval all = Interval::none();
  const Interval whole_side = box[first_side];
  for (i64 index = whole_side.least; index <= whole_side.most; ++index) {
    box[first_side] = {index, index};
    all = all.joined(of_box(box, first_side + 1));
  }
  return all;
}

Interval TensorBounds::of_places(i64 begin, i64 end) const {
  if (levels_.empty()) return end - begin <= kMostRead ? read(begin, end) : unknown_;
  Interval all = Interval::none();
  // Level -1 is the elements. Each level gives the ends that fill no whole group, and leaves the rest to the next.
  for (int level = -1; begin < end; ++level) {
    const auto join = [&](i64 from, i64 to) {
      if (level < 0) all = all.joined(read(from, to));
      for (i64 at = from; level >= 0 && at < to; ++at) all = all.joined(levels_[level][at]);
    };
    const i64 inner_begin = min(round_up(begin, kGroup), end);
    const i64 inner_end = max(end / kGroup * kGroup, inner_begin);
    join(begin, inner_begin);
    join(inner_end, end);
    begin = inner_begin / kGroup;
    end = inner_end / kGroup;
  }
  return all;
}

Interval TensorBounds::read(i64 begin, i64 end) const {
  Interval all = Interval::none();
  const i64 run = sizes_[rank_ - 1];
  const i64 stride = tensor_.rank == 0 ? 0 : tensor_.strides[rank_ - 1];
  while (begin < end) {
    i64 offset = 0;
    i64 rest = begin;
    for (int side = tensor_.rank - 1; side >= 0; rest /= sizes_[side--]) {
      offset += rest % sizes_[side] * tensor_.strides[side];
    }
    const i64 count = min(end - begin, run - begin % run);
    if (tensor_.dtype == ONCHIP_BOOL) {
      const Interval bytes = interval_of_elements(static_cast<const u8*>(tensor_.data) + offset, count, stride);
      all = all.joined({min<i64>(bytes.least, 1), min<i64>(bytes.most, 1)});
    } else if (tensor_.dtype == ONCHIP_INT32) {
      all = all.joined(interval_of_elements(static_cast<const int*>(tensor_.data) + offset, count, stride));
    } else {
      all = all.joined(interval_of_elements(static_cast<const i64*>(tensor_.data) + offset, count, stride));
    }
    begin += count;
  }
  return all;
}

}  // namespace onchip::cpu
