// The steps of quantising that a forward call shares.
#pragma once

#include "common/quantized.h"
#include "gpu/launch/arguments.hpp"

namespace onchip::cuda {

// It needs a DeviceScope. Of E4M3 inputs it takes only V.
void quantize_keys_and_values(const Quantize& problem, const Machine& machine, void* stream);

// For a kernel whose queries begin with `first_query`. Without a q_out, Q is that of the inputs.
QuantizedInputs quantized_inputs(const Quantize& operands, const QuantizedLayout& layout, int first_query);

}  // namespace onchip::cuda
