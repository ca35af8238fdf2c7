#pragma once

#include "gpu/jit/sources.hpp"

namespace onchip::cuda {

// The one kernel that append() needs for new tokens of this type, whatever their shapes.
Specialised append_kernel(int dtype, bool fp8_cache);

}  // namespace onchip::cuda
