// Fills the C argument structs from the named tuples of onchip._arguments. Only what the structs cannot express is
// refused here; the library checks the rest.
#pragma once

#include "tensor.hpp"

namespace onchip::python {

// `inputs` is an Inputs and `options` an Options.
onchip_attention_args read_attention(const nb::tuple& inputs, const nb::tuple& options, nb::handle out, nb::handle lse);

// `gradients` is a Gradients. The result points to `forward`.
onchip_backward_args read_backward(const onchip_attention_args& forward, const nb::tuple& gradients, bool accumulate);

}  // namespace onchip::python
