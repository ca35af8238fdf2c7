#pragma once

#include <cstdint>

namespace onchip::plan {

// What plans need to know of a Hopper GPU. The defaults are an H100's.
struct Machine {
  int multiprocessors = 132;
  int64_t l2_bytes = int64_t{50} << 20;
};

}  // namespace onchip::plan
