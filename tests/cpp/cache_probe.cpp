// Fills the kernel cache in a process of its own, and says whether that loaded NVRTC. Each argument is a folder to
// search for NVRTC.
#include <dlfcn.h>

#include <cstdio>

#include "core/error.hpp"
#include "sample_kernel.hpp"

int main(int argc, char** argv) try {
  for (int i = 1; i < argc; ++i) onchip_add_nvrtc_directory(argv[i]);
  const onchip::cuda::KernelSource sources[] = {onchip::test::sample_kernel()};
  onchip::cuda::fill_cache(sources);

  Dl_info origin{};
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    if (void* nvrtc = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) dladdr(dlsym(nvrtc, "nvrtcVersion"), &origin);
  }
  std::printf("NVRTC: %s", origin.dli_fname == nullptr ? "not loaded" : origin.dli_fname);
  return 0;
} catch (const onchip::Failure& failure) {
  std::printf("status %d: %s", failure.status(), failure.what());
  return 1;
}
