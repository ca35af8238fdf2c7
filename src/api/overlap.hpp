// Whether strided tensors share memory. Interleaved views, such as the slices of a packed QKV, do not.
#pragma once

#include <cstdint>

#include "onchip/onchip.h"

namespace onchip::api {

// The lowest and the highest byte of a tensor that is not empty.
struct Extent {
  uintptr_t first;
  uintptr_t last;

  [[nodiscard]] bool meets(const Extent& other) const { return first <= other.last && other.first <= last; }
};

// The rank of `a` must have been checked.
bool same_elements(const onchip_tensor& a, const onchip_tensor& b);

// The general question is NP-hard. These are exact for what slicing and transposing make; on strides that would take a
// long search they answer false, so that no valid call is ever refused. The tensors must not be empty.
bool overlaps_itself(const onchip_tensor& tensor);
bool overlap(const onchip_tensor& a, const Extent& a_extent, const onchip_tensor& b, const Extent& b_extent);

}  // namespace onchip::api
