#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "onchip/onchip.h"

namespace onchip::python {

// Views a tensor through DLPack's C exchange table, which recent PyTorch offers and which is several times faster than
// its Python attributes. Gives nothing, and raises nothing, where the table is missing or the tensor is unusual.
std::optional<onchip_tensor> read_through_dlpack(nanobind::handle source);

}  // namespace onchip::python
