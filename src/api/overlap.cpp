#include "api/overlap.hpp"

#include <array>
#include <cstdlib>

#include "core/problem.hpp"

namespace onchip::api {
namespace {

constexpr int kSearchSteps = 1024;

// The sums of stride * x over some terms, where each x is a whole number from 0 to its term's `most`.
class Sums {
 public:
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most == 0) return;
    reach_ += stride * most;
    int at = 0;
    while (at < count_ && terms_[at].stride > stride) ++at;
    if (at < count_ && terms_[at].stride == stride) {
      terms_[at].most += most;
      return;
    }
    for (int i = count_++; i > at; --i) terms_[i] = terms_[i - 1];
    terms_[at] = {stride, most};
  }

  // Whether some sum lies in [target - slack, target].
  bool include(int64_t target, int64_t slack) { return search(0, target, reach_ + slack); }

 private:
  struct Term {
    int64_t stride;
    int64_t most;
  };

  // `reach` is the most that the terms from `level` on and the slack add up to.
  bool search(int level, int64_t target, int64_t reach) {
    if (target < 0 || target > reach) return false;
    if (level == count_) return true;
    const auto [stride, most] = terms_[level];
    const int64_t rest = reach - stride * most;
    for (int64_t x = min(most, target / stride); x >= 0 && target - x * stride <= rest && steps_left_ > 0; --x) {
      --steps_left_;
      if (search(level + 1, target - x * stride, rest)) return true;
    }
    return false;
  }

  std::array<Term, 2 * ONCHIP_MAX_RANK> terms_;  // largest stride first
  int count_ = 0;
  int64_t reach_ = 0;
  int steps_left_ = kSearchSteps;
};

// Whether side `a` moves in longer steps than side `b`; ties go by position.
bool is_outer(const onchip_tensor& tensor, int a, int b) {
  const int64_t a_stride = std::abs(tensor.strides[a]);
  const int64_t b_stride = std::abs(tensor.strides[b]);
  return a_stride > b_stride || (a_stride == b_stride && a < b);
}

// Whether one or more steps forward along `side` can be undone by steps either way along the sides inside it.
bool inner_sides_undo(const onchip_tensor& tensor, int side) {
  const int64_t stride = std::abs(tensor.strides[side]);
  const auto is_inner = [&](int other) { return tensor.shape[other] > 1 && is_outer(tensor, side, other); };
  int64_t inner_reach = 0;
  for (int other = 0; other < tensor.rank; ++other) {
    if (is_inner(other)) inner_reach += std::abs(tensor.strides[other]) * (tensor.shape[other] - 1);
  }
  if (inner_reach < stride) return false;

  Sums sums;
  sums.add(stride, tensor.shape[side] - 2);
  for (int other = 0; other < tensor.rank; ++other) {
    if (is_inner(other)) sums.add(std::abs(tensor.strides[other]), 2 * (tensor.shape[other] - 1));
  }
  return sums.include(inner_reach - stride, 0);
}

}  // namespace

bool same_elements(const onchip_tensor& a, const onchip_tensor& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.rank == b.rank;
  for (int side = 0; same && side < a.rank; ++side) {
    same = a.shape[side] == b.shape[side] && (a.shape[side] == 1 || a.strides[side] == b.strides[side]);
  }
  return same;
}

bool overlaps_itself(const onchip_tensor& tensor) {
  for (int side = 0; side < tensor.rank; ++side) {
    if (tensor.shape[side] > 1 && inner_sides_undo(tensor, side)) return true;
  }
  return false;
}

// Steps up from a's first byte and steps down from b's last must together cover the distance between the two.
bool overlap(const onchip_tensor& a, const Extent& a_extent, const onchip_tensor& b, const Extent& b_extent) {
  if (!a_extent.meets(b_extent)) return false;
  Sums sums;
  int64_t slack = 0;
  for (const onchip_tensor* tensor : {&a, &b}) {
    const int bytes = element_bytes(tensor->dtype);
    slack += bytes - 1;
    for (int side = 0; side < tensor->rank; ++side) {
      if (tensor->shape[side] > 1) sums.add(std::abs(tensor->strides[side]) * bytes, tensor->shape[side] - 1);
    }
  }
  return sums.include(static_cast<int64_t>(b_extent.last - a_extent.first), slack);
}

}  // namespace onchip::api
