#pragma once

#include "common/quantized.h"
#include "core/problem.hpp"

namespace onchip::plan {

// Depends on the problem's sizes alone, so that the quantiser and any call on its result agree.
QuantizedLayout quantized_layout(const Attention& problem);

}  // namespace onchip::plan
