#pragma once

#include "common/portable.h"

namespace onchip {

// The copy engine's description of a tensor. The driver writes it.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace onchip
