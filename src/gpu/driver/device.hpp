#pragma once

#include <optional>
#include <span>
#include <string>

#include "gpu/arch.hpp"
#include "onchip/onchip.h"

namespace onchip::cuda {

struct Device {
  int handle = 0;  // its CUdevice
  std::string name;
  int major = 0;  // the compute capability
  int minor = 0;
  std::optional<Arch> arch;  // whose kernels it runs; none if it is too old
  Machine machine;           // points to that, or holds null
};

// Every GPU that the driver shows, by ordinal. They live as long as the process.
std::span<const Device> devices();

// Refuses an ordinal that names no GPU.
void describe_memory(int ordinal, onchip_gpu_memory& memory);

// Refuses an ordinal that names no GPU, or one that onchip has no kernels for.
const Device& supported_device(int ordinal);

// Refuses a GPU that does not run Hopper's kernels, which are the only ones for `what`.
void require_hopper(int ordinal, const char* what);

// The architecture to compile ahead for: that GPU's if there is one, else what ONCHIP_ARCH names, else Hopper.
Arch arch_to_precompile(int ordinal);

// Makes a context of a supported device current on this thread, and restores what was current before.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace onchip::cuda
