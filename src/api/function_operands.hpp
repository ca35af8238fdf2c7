// Checks score and mask functions, and adds their tensors to those of the call.
#pragma once

#include "api/operands.hpp"

namespace onchip::api {

// A backend may trust every operation, type, operand and slot of the results.
Function add_score_function(const onchip_function* given, Operands& operands);
Function add_mask_function(const onchip_function* given, Operands& operands);

// Needs the problem's options.
void add_functions(const onchip_attention_args& args, Operands& operands, Attention& problem);

void add_function_gradients(const onchip_tensor* gradients, Operands& operands, Backward& problem);

}  // namespace onchip::api
