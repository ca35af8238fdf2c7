// What the fake driver was asked to do. It shows an A100 and then two H100s, and runs nothing.
#pragma once

#include <cuda.h>

#include <array>
#include <string>
#include <vector>

struct FakeKernel {
  std::string name;
  int loaded_on = -1;  // a device
  int shared_limit = 0;
  int shared_limit_device = -1;
};

struct FakeDriver {
  int version = CUDA_VERSION;
  bool capturing = false;  // in global mode
  int images_to_reject = 0;
  int libraries = 0;  // loaded and not unloaded
  FakeKernel kernel;

  struct {
    CUlaunchConfig config;
    std::vector<CUlaunchAttribute> attributes;
    void* kernel;
    void* first_argument;
  } launch{};

  struct {
    CUtensorMapDataType type;
    void* data;
    std::vector<std::array<cuuint64_t, 4>> sides;  // size, stride, box and step
    CUtensorMapSwizzle swizzle;
    CUtensorMapL2promotion l2_promotion;
  } map{};
};

FakeDriver& fake_driver();

// The devices of this thread's stack of contexts, current last.
std::vector<int>& fake_contexts();
