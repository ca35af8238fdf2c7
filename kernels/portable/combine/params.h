// The combine kernel's config and argument.
#pragma once

#include "common/view.h"

namespace onchip {

struct CombineConfig {
  static constexpr KernelId kKernel{"combine", "portable/combine/combine.cuh"};

  bool stacked = false;  // the parts are the float32 results of split-KV
  int width = 1;         // elements that a lane moves at once

  bool operator==(const CombineConfig&) const = default;
};

struct CombineParams {
  static constexpr int kMaxViews = 32;
  static constexpr int kRowsPerCta = 4;
  static constexpr int kThreads = 32 * kRowsPerCta;

  struct Part {
    View out, lse;
  };

  int parts = 0;
  int tokens = 0;
  int heads = 0;
  int dim = 0;
  i64 rows = 0;
  // When set, the parts follow views[0] at these distances, and there may be any number of them.
  i64 out_part_stride = 0;
  i64 lse_part_stride = 0;
  i64 lse_rests = 0;  // unless 0, the distance from a split's LSE to what rounding took from it
  Part result;
  Part views[kMaxViews];
};

}  // namespace onchip
