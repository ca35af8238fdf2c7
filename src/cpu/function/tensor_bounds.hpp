// Bounds on what a load from a tensor of integers or bools gives, for whole intervals of indices.
#pragma once

#include <array>
#include <vector>

#include "common/function/interval.h"
#include "onchip/onchip.h"

namespace onchip::cpu {

class TensorBounds {
 public:
  using Indices = std::array<Interval, ONCHIP_MAX_RANK>;

  // Reads the whole tensor once, unless it has more than `most_elements`. Then only small boxes get bounds.
  TensorBounds(const onchip_tensor& tensor, double most_elements);

  [[nodiscard]] Interval of(const Indices& indices) const;

 private:
  [[nodiscard]] i64 place_of(const Indices& box, i64 Interval::*end) const;
  [[nodiscard]] Interval of_box(Indices box, int first_side) const;
  [[nodiscard]] Interval of_places(i64 begin, i64 end) const;
  [[nodiscard]] Interval read(i64 begin, i64 end) const;

  const onchip_tensor& tensor_;
  // A place counts elements in row-major order over these sizes, in which an expanded side has length 1.
  std::array<i64, ONCHIP_MAX_RANK> sizes_{1, 1, 1, 1};
  int rank_;
  Interval unknown_;
  bool is_countable_ = false;
  // Each entry joins a group of those of the level below, and the first level a group of elements.
  std::vector<std::vector<Interval>> levels_;
};

}  // namespace onchip::cpu
