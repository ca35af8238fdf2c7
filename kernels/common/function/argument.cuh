// The argument of a kernel that may run score or mask functions.
#pragma once

#include "common/function/code.cuh"

namespace onchip {

template <typename Params>
struct WithFunctions {
  Params params;
  [[no_unique_address]] function::Values values;
};

// `params` must be those of the kernel's argument.
template <typename Params>
ONCHIP_INLINE const function::Values& function_values(const Params& params) {
  return reinterpret_cast<const WithFunctions<Params>&>(params).values;
}

}  // namespace onchip
