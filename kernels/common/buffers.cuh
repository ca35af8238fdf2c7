#pragma once

#include "common/portable.h"

namespace onchip {

// An array that takes no space when kCount is 0.
template <typename T, int kCount>
struct Buffers {
  T each[kCount];
  ONCHIP_INLINE T& operator[](int i) { return each[i]; }
  ONCHIP_INLINE const T& operator[](int i) const { return each[i]; }
};

template <typename T>
struct Buffers<T, 0> {
  ONCHIP_INLINE T& operator[](int) const { __builtin_unreachable(); }  // named only in discarded branches
};

}  // namespace onchip
