#pragma once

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
  Machine machine;  // its arch is null if onchip has no kernels for it
};

// Every GPU that the driver shows, by ordinal. They live as long as the process.
std::span<const Device> devices();

// Refuses an ordinal that names no GPU.
void describe_memory(int ordinal, onchip_gpu_memory& memory);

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
