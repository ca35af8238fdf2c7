// Launches the kernels that measure a GPU.
#pragma once

#include "gpu/jit/kernel_table.hpp"
#include "sm90/probe/params.h"

namespace onchip::cuda {

inline Specialised probe_kernel(int kind) { return {"probe", {{{"kKind", kind}}}, 4 * ProbeParams::kSharedWords}; }

inline KernelFamily probe_family() {
  KernelFamily family;
  for (int kind = 0; kind <= static_cast<int>(ProbeKind::kMultiplyFp8); ++kind) family.emplace_back(probe_kernel(kind));
  return family;
}

inline void probe(int device, ProbeKind kind, int blocks, const ProbeParams& params, void* stream) {
  const DeviceScope scope(device);
  const Kernel kernel = kernel_for(device, probe_kernel(static_cast<int>(kind)), probe_family);
  launch(kernel, blocks, ProbeParams::threads(kind), &params, stream);
}

}  // namespace onchip::cuda
