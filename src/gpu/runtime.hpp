// What the kernel launchers need from CUDA: devices, compiled kernels, tensor maps and launches.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gpu/arch.hpp"
#include "gpu/driver/device.hpp"

namespace onchip::cuda {

// One translation unit for NVRTC. It may include any file under kernels/ by its path from there.
struct KernelSource {
  std::string entry;  // the name of its extern "C" kernel
  std::string text;
  int shared_bytes = 0;  // the dynamic shared memory that it is launched with
  // Prefers shared memory to L1. An SM must be idle to change that balance, so kernels that are to run side
  // by side must agree on it.
  bool most_shared = false;
  int cluster = 1;  // CTAs that each block of a launch stands for
};

// Compiles in parallel the kernels that the disk cache lacks, and stores them there. Fails if it cannot store them.
void fill_cache(std::span<const KernelSource> sources, const Arch& arch);

struct Kernel {
  void* handle = nullptr;
  int shared_bytes = 0;
  // Under PDL a kernel may start before the one ahead of it has finished. So each must wait for that one
  // (griddepcontrol.wait) before it touches global memory.
  bool pdl = false;
  int cluster = 1;
};

// Loads kernels for the device of the enclosing DeviceScope, from the disk cache or compiled in parallel. They stay
// loaded for the life of the process. Safe while a stream is being captured.
std::vector<Kernel> load(int device, std::span<const KernelSource> sources);

// `params` is the kernel's only argument.
void launch(const Kernel& kernel, int blocks, int threads, const void* params, void* stream);

// A tensor of 16-bit elements, as TMA reads it.
struct TensorMapShape {
  const void* data = nullptr;
  int dtype = 0;
  std::array<uint64_t, 4> sizes{};         // fastest side first
  std::array<uint64_t, 3> stride_bytes{};  // of every side but the fastest
  std::array<uint32_t, 4> box{};
};

// Writes a tiled tensor map with a 128-byte swizzle to `map`. Elements out of bounds read as zero.
void encode_tensor_map(void* map, const TensorMapShape& shape);

// Copies after all that is queued on the stream, and waits. Returns false, doing nothing, while the stream is captured.
bool copy_to_host(void* to, const void* from, size_t bytes, void* stream);

}  // namespace onchip::cuda
