// Remembers the loaded kernels, so that a call finds its own without building any source text.
#pragma once

#include <optional>
#include <vector>

#include "gpu/jit/sources.hpp"
#include "gpu/runtime.hpp"

namespace onchip::cuda {

using KernelFamily = std::vector<KernelConfig>;

std::optional<Kernel> find_kernel(int device, const KernelConfig& config);

// Loads those that are not loaded yet, compiling them in parallel.
void load_family(int device, const KernelFamily& family);

void precompile_family(const KernelFamily& family, const Arch& arch);

// `family` lists `config` and all the other kernels that such calls may come to need.
template <typename ListFamily>
Kernel kernel_for(int device, const KernelConfig& config, ListFamily family) {
  if (const std::optional<Kernel> kernel = find_kernel(device, config)) return *kernel;
  load_family(device, family());
  return find_kernel(device, config).value();
}

}  // namespace onchip::cuda
