// The few lines that specialise each kernel.
#pragma once

#include "cuda/runtime.hpp"
#include "sm90/backward_config.h"
#include "sm90/forward_config.h"

namespace onchip::cuda {

struct MergeConfig {
  bool stacked = false;
  int width = 1;

  bool operator==(const MergeConfig&) const = default;
};

struct DeltaConfig {
  int width = 1;

  bool operator==(const DeltaConfig&) const = default;
};

struct GatherConfig {
  int width = 1;
  int rows = 0;
  int slabs = 0;

  bool operator==(const GatherConfig&) const = default;
};

KernelSource source_of(const BackwardConfig& config);
KernelSource source_of(const DeltaConfig& config);
KernelSource source_of(const GatherConfig& config);
KernelSource source_of(const ForwardConfig& config);
KernelSource source_of(const MergeConfig& config);

}  // namespace onchip::cuda
