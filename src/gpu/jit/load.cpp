// Kernels are loaded as CUkernel handles, which launch in any context of their device.
#include "gpu/driver/driver.hpp"
#include "gpu/jit/kernel_cache.hpp"

namespace onchip::cuda {
namespace {

// Older drivers cannot capture PDL in a graph; there, kernels run in plain stream order.
constexpr int kOldestPdlDriver = cuda_version(12, 3);

abi::Result load_cubin(const Cubin& cubin, const Device& device, const KernelSource& source, void*& kernel) {
  const Driver& cuda = driver();
  void* library = nullptr;
  abi::Result result = cuda.cuLibraryLoadData(&library, cubin.bytes.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result != abi::kSuccess) return result;
  result = cuda.cuLibraryGetKernel(&kernel, library, source.entry.c_str());
  const auto set = [&](int attribute, int value) {
    if (result == abi::kSuccess) result = cuda.cuKernelSetAttribute(attribute, value, kernel, device.handle);
  };
  set(abi::kMaxDynamicSharedBytes, source.shared_bytes);
  if (source.most_shared) set(abi::kPreferredSharedPercent, 100);
  // Loading is lazy, and a first launch that loads code may wait for the GPU. Asking for the function loads it now.
  void* function = nullptr;
  if (result == abi::kSuccess) result = cuda.cuKernelGetFunction(&function, kernel);
  if (result != abi::kSuccess) cuda.cuLibraryUnload(library);
  return result;
}

Kernel load_kernel(const Device& device, const KernelSource& source, const Cubin& cubin, const KernelCache& cache) {
  Kernel kernel{.shared_bytes = source.shared_bytes,
                .pdl = device.machine.arch->pdl && driver().version >= kOldestPdlDriver,
                .cluster = source.cluster};
  abi::Result result = load_cubin(cubin, device, source, kernel.handle);
  // An intact entry may still be one that this driver rejects.
  if (result != abi::kSuccess && result != abi::kOutOfMemory && cubin.from_cache) {
    result = load_cubin(cache.rebuild(source), device, source, kernel.handle);
  }
  if (result != abi::kSuccess) {
    fail(result, joined({"loading ", source.entry, " with ", source.shared_bytes, " bytes of shared memory"}));
  }
  return kernel;
}

}  // namespace

std::vector<Kernel> load(int device, std::span<const KernelSource> sources) {
  const Device& gpu = supported_device(device);
  const RelaxedCapture relaxed;
  const KernelCache cache(*gpu.machine.arch);
  const std::vector<Cubin> cubins = cache.get(sources);
  std::vector<Kernel> kernels(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) kernels[i] = load_kernel(gpu, sources[i], cubins[i], cache);
  return kernels;
}

}  // namespace onchip::cuda
