// The steps of quantising that a forward call shares.
#pragma once

#include "common/quantized.h"
#include "gpu/launch/arguments.hpp"

namespace onchip::cuda {

// It needs a DeviceScope. Without a q_out it leaves Q alone, and of E4M3 inputs it takes only V.
void launch_quantizer(const Quantize& problem, const Machine& machine, void* stream);

// For a kernel whose queries begin with `first_query`. Without a q_out, Q is that of the inputs.
QuantizedInputs quantized_inputs(const Quantize& operands, const QuantizedLayout& layout, int first_query);

}  // namespace onchip::cuda
