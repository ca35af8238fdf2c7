#pragma once

#include <span>
#include <string>

#include "gpu/runtime.hpp"

namespace onchip::cuda {

struct Device {
  int handle = 0;  // its CUdevice
  std::string name;
  int major = 0;  // the compute capability
  int minor = 0;
  DeviceLimits limits;

  [[nodiscard]] bool supported() const { return major == 9 && minor == 0; }
};

// Every GPU that the driver shows, by ordinal. They live as long as the process.
std::span<const Device> devices();

struct DeviceMemory {
  int64_t bytes = 0;
  int64_t l2_bytes = 0;
  double bytes_per_second = 0;
};

// Refuses an ordinal that names no GPU.
DeviceMemory device_memory(int ordinal);

// Refuses an ordinal that names no GPU, or one that onchip has no kernels for.
const Device& supported_device(int ordinal);

}  // namespace onchip::cuda
