// The few lines that specialise each kernel.
#pragma once

#include <array>
#include <string_view>

#include "gpu/runtime.hpp"
#include "sm90/backward/config.h"
#include "sm90/forward/config.h"

namespace onchip::cuda {

// The kernel of sm90/<name>.cuh, for those that a few named constants specialise. The names are literals.
struct Specialised {
  struct Constant {
    std::string_view name;
    int value = 0;

    bool operator==(const Constant&) const = default;
  };

  std::string_view name;
  std::array<Constant, 12> constants{};
  int shared_bytes = 0;
  bool most_shared = false;  // see KernelSource

  bool operator==(const Specialised&) const = default;
};

KernelSource source_of(const BackwardConfig& config);
KernelSource source_of(const ForwardConfig& config);
KernelSource source_of(const Specialised& config);

}  // namespace onchip::cuda
