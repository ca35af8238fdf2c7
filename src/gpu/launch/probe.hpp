// Launches the kernels that measure a GPU.
#pragma once

#include "gpu/jit/kernel_table.hpp"
#include "sm90/probe/params.h"

namespace onchip::cuda {

inline KernelFamily probe_family() {
  KernelFamily family;
  for (int kind = 0; kind <= static_cast<int>(ProbeKind::kMultiplyFp8); ++kind)
    family.emplace_back(ProbeConfig{static_cast<ProbeKind>(kind)});
  return family;
}

inline void probe(int device, ProbeKind kind, int blocks, const ProbeParams& params, void* stream) {
  require_hopper(device, "the probe");
  const DeviceScope scope(device);
  const Kernel kernel = kernel_for(device, ProbeConfig{kind}, probe_family);
  launch(kernel, blocks, ProbeParams::threads(kind), &params, stream);
}

}  // namespace onchip::cuda
