// What the kernel launchers need from CUDA: devices, compiled kernels, tensor maps and launches.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace onchip::cuda {

struct DeviceLimits {
  int multiprocessors = 0;
  int64_t l2_bytes = 0;
};

// Refuses any GPU but Hopper, by name. Cheap after the first call.
const DeviceLimits& device_limits(int device);

// Makes a context of the device current on this thread, and restores what was current before.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

// One translation unit for NVRTC. It may include any file under kernels/ by its path from there.
struct KernelSource {
  std::string entry;  // the name of its extern "C" kernel
  std::string text;
  int shared_bytes = 0;  // the dynamic shared memory that it is launched with
  // Prefers shared memory to L1. A multiprocessor must be idle to change that balance, so kernels that are to run side
  // by side must agree on it.
  bool most_shared = false;
};

struct Compiled {
  std::string cubin;
  std::string report;  // NVRTC's log, with the assembler's resource report
};

// Always runs NVRTC, for sm_90a.
Compiled compile(const KernelSource& source);

// Compiles, side by side, those that the disk cache lacks, and stores them there. Fails if it cannot store them.
void fill_cache(std::span<const KernelSource> sources);

struct Kernel {
  void* handle = nullptr;
  int shared_bytes = 0;
};

// Loads kernels for the device of the enclosing DeviceScope, from the disk cache or compiled side by side. They stay
// loaded for the life of the process. Safe while a stream is being captured.
std::vector<Kernel> load(int device, std::span<const KernelSource> sources);

// Every kernel is launched as a programmatic dependent: it may start before the one ahead of it has finished, and must
// wait for that one (griddepcontrol.wait) before it touches global memory. `params` is its only argument.
void launch(const Kernel& kernel, int blocks, int threads, const void* params, void* stream);

struct TensorMapShape {
  const void* data = nullptr;
  int dtype = 0;  // an onchip_dtype
  int rank = 0;
  std::array<uint64_t, 5> sizes{};         // fastest side first
  std::array<uint64_t, 4> stride_bytes{};  // of every side but the fastest
  std::array<uint32_t, 5> box{};
  int swizzle_bytes = 128;  // 0, 32, 64 or 128
  int l2_promotion_bytes = 128;
};

// Writes a 128-byte tiled tensor map to 64-byte aligned `map`. Elements out of bounds read as zero.
void encode_tensor_map(void* map, const TensorMapShape& shape);

// Copies after all that is queued on the stream, and waits. Returns false, doing nothing, while the stream is captured.
bool copy_to_host(void* to, const void* from, size_t bytes, void* stream);

}  // namespace onchip::cuda
