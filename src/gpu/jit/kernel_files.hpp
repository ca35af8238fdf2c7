// The files under kernels/, which NVRTC compiles at run time.
#pragma once

#include <string>
#include <vector>

namespace onchip::cuda {

struct KernelFile {
  std::string path;  // from kernels/
  std::string text;
};

// As they were when the library was built, sorted by path. The build generates this function.
std::vector<KernelFile> embedded_kernel_files();

// The embedded files, or those under ONCHIP_KERNEL_DIR where that is set.
std::vector<KernelFile> kernel_files();

}  // namespace onchip::cuda
