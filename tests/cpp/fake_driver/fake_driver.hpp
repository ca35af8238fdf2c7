// What the fake driver was asked to do. It shows an A100 and then two H100s, and runs nothing.
#pragma once

#include <cuda.h>

#include <array>
#include <functional>
#include <string>
#include <vector>

struct FakeKernel {
  std::string name;
  std::string image;   // up to its first zero byte
  int loaded_on = -1;  // a device
  int shared_limit = 0;
  int shared_limit_device = -1;
  int shared_percent = -1;  // the preferred carve-out
};

// What the fake driver writes into a CUtensorMap. The fastest side comes first.
struct FakeMap {
  void* data;
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion l2_promotion;
  std::array<cuuint64_t, 4> sizes;
  std::array<cuuint64_t, 3> stride_bytes;
  std::array<cuuint32_t, 4> box, steps;
};

struct FakeDriver {
  int version = CUDA_VERSION;
  bool capturing = false;  // in global mode
  int images_to_reject = 0;
  int libraries = 0;             // loaded and not unloaded
  FakeKernel* kernel = nullptr;  // the last one asked for
  std::function<void(const FakeKernel&, const CUlaunchConfig&, const void* first_argument)> on_launch;
};

FakeDriver& fake_driver();

// The devices of this thread's stack of contexts, current last.
std::vector<int>& fake_contexts();
