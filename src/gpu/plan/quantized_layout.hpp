#pragma once

#include "common/quantized.h"
#include "core/problem.hpp"

namespace onchip::plan {

// Unless the call quantises for itself, this depends on sizes alone, so that the quantiser and any call on its result
// agree.
QuantizedLayout quantized_layout(const Attention& problem);

}  // namespace onchip::plan
