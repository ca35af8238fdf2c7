#pragma once

#include <span>
#include <string>

#include "gpu/arch.hpp"

namespace onchip::cuda {

struct Device {
  int handle = 0;  // its CUdevice
  std::string name;
  int major = 0;  // the compute capability
  int minor = 0;
  Machine machine;  // its arch is null if onchip has no kernels for it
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
