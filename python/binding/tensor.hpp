#pragma once

#include <nanobind/nanobind.h>

#include "onchip/onchip.h"

namespace onchip::python {

namespace nb = nanobind;

// Views a PyTorch tensor or an onchip._layout.Layout; None gives an absent tensor. `name` is for error messages.
onchip_tensor read_tensor(nb::handle source, const char* name);

}  // namespace onchip::python
