// Kernels are loaded as CUkernel handles, which launch in any context of their device, not only the one that loaded
// them.
#include "cuda/device.hpp"
#include "cuda/driver.hpp"
#include "cuda/kernel_cache.hpp"

namespace onchip::cuda {
namespace {

// Loading is lazy by default, and a first launch that loads code may wait for the GPU. So finish it now.
abi::Result load_into_context(void* kernel) {
  void* function = nullptr;
  const abi::Result result = driver().cuKernelGetFunction(&function, kernel);
  return result == abi::kSuccess && driver().cuFuncLoad != nullptr ? driver().cuFuncLoad(function) : result;
}

abi::Result load_cubin(const Cubin& cubin, const std::string& entry, void*& kernel) {
  void* library = nullptr;
  abi::Result result =
      driver().cuLibraryLoadData(&library, cubin.bytes.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result != abi::kSuccess) return result;
  result = driver().cuLibraryGetKernel(&kernel, library, entry.c_str());
  if (result == abi::kSuccess) result = load_into_context(kernel);
  if (result != abi::kSuccess) driver().cuLibraryUnload(library);
  return result;
}

Kernel load_kernel(const Device& device, const KernelSource& source, const Cubin& cubin, const KernelCache& cache) {
  Kernel kernel{.shared_bytes = source.shared_bytes};
  abi::Result result = load_cubin(cubin, source.entry, kernel.handle);
  // An intact entry may still come from an NVRTC that is too new for this driver.
  if (result != abi::kSuccess && result != abi::kOutOfMemory && cubin.from_cache) {
    result = load_cubin(cache.rebuild(source), source.entry, kernel.handle);
  }
  if (result != abi::kSuccess) fail(result, "loading " + source.entry);

  result =
      driver().cuKernelSetAttribute(abi::kMaxDynamicSharedBytes, source.shared_bytes, kernel.handle, device.handle);
  if (result != abi::kSuccess) {
    fail(result, "giving " + source.entry + " " + std::to_string(source.shared_bytes) + " bytes of shared memory");
  }
  return kernel;
}

}  // namespace

std::vector<Kernel> load(int device, std::span<const KernelSource> sources) {
  const Device& gpu = supported_device(device);
  const RelaxedCapture relaxed;
  const KernelCache cache;
  const std::vector<Cubin> cubins = cache.get(sources);
  std::vector<Kernel> kernels(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) kernels[i] = load_kernel(gpu, sources[i], cubins[i], cache);
  return kernels;
}

}  // namespace onchip::cuda
