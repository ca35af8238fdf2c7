// The configs and arguments of the kernels that only mask functions need.
#pragma once

#include "common/function/values.h"
#include "common/view.h"
#include "common/visibility.h"

namespace onchip {

struct SummariseConfig {
  static constexpr KernelId kKernel{"summarise", "portable/mask/summarise.cuh"};

  bool operator==(const SummariseConfig&) const = default;
};

struct SummariseParams {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;

  function::Tensor tensor;
  int dtype = 0;
  int side = 0;
  int groups = 0;
};

struct ClassifyConfig {
  static constexpr KernelId kKernel{"classify_tiles", "portable/mask/classify.cuh"};

  function::Kind function;

  bool operator==(const ClassifyConfig&) const = default;
};

struct ClassifyParams {
  static constexpr int kThreads = 256;
  static constexpr int kRunTiles = 64;

  View any_kept, all_kept;
  Lengths lengths;
  int batch = 0;
  int heads = 0;
  int tile_rows = 0;
  int tile_keys = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR int bands() const { return ceil_div(lengths.queries, tile_rows); }
  [[nodiscard]] ONCHIP_CONSTEXPR int tiles_in_band() const { return ceil_div(lengths.keys, tile_keys); }
  [[nodiscard]] ONCHIP_CONSTEXPR int runs_in_band() const { return ceil_div(tiles_in_band(), int{kRunTiles}); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 runs() const { return i64{batch} * heads * bands() * runs_in_band(); }
};

}  // namespace onchip
