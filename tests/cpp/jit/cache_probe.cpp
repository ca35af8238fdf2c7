// Gets a kernel from the cache in a process of its own, and prints which NVRTC that loaded and how the cubin begins.
// Each argument is a folder to search for NVRTC.
#include <dlfcn.h>

#include <cstdio>

#include "core/error.hpp"
#include "gpu/jit/kernel_cache.hpp"
#include "support/sample_kernel.hpp"

int main(int argc, char** argv) try {
  for (int i = 1; i < argc; ++i) onchip_add_nvrtc_directory(argv[i]);
  const onchip::cuda::KernelSource sources[] = {onchip::test::sample_kernel()};
  const std::string cubin = onchip::cuda::KernelCache(onchip::kHopper).get(sources).front().bytes;

  Dl_info origin{};
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    if (void* nvrtc = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) dladdr(dlsym(nvrtc, "nvrtcVersion"), &origin);
  }
  std::printf("NVRTC: %s; %s", origin.dli_fname == nullptr ? "not loaded" : origin.dli_fname, cubin.c_str());
  return 0;
} catch (const onchip::Failure& failure) {
  std::printf("status %d: %s", failure.status(), failure.what());
  return 1;
}
