#pragma once

#include <string>

#include "gpu/runtime.hpp"

namespace onchip::test {

// Compiles quickly, and still needs a file under kernels/.
inline cuda::KernelSource sample_kernel(int value = 1) {
  return {"sample",
          "#include \"common/portable.h\"\n"
          "extern \"C\" __global__ void sample(int* out) { *out = onchip::max(*out, " +
              std::to_string(value) + "); }\n",
          100'000};
}

}  // namespace onchip::test
