#include "gpu/jit/kernel_files.hpp"

#include "core/environment.hpp"
#include "core/error.hpp"
#include "gpu/jit/files.hpp"

namespace onchip::cuda {

std::vector<KernelFile> kernel_files() {
  const std::string directory(environment("ONCHIP_KERNEL_DIR"));
  if (directory.empty()) return embedded_kernel_files();
  if (!is_directory(directory)) refuse({"ONCHIP_KERNEL_DIR is ", directory, "; it must name a folder, or be unset"});
  const std::string prefix = directory + "/";
  std::vector<KernelFile> files;
  for (const std::string& path : list_files(directory)) {
    std::optional<std::string> text = read_file(prefix + path);
    if (!text) refuse({"cannot read ", path, " under ONCHIP_KERNEL_DIR"});
    files.push_back({path, std::move(*text)});
  }
  return files;
}

}  // namespace onchip::cuda
