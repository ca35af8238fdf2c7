#pragma once

#include "common/portable.h"

namespace onchip {

// A TMA descriptor (CUtensorMap). The driver writes it.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace onchip
