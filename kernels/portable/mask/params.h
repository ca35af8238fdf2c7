// The configs and arguments of the kernels that prepare a mask or a bias for the attention kernels.
#pragma once

#include "common/function/values.h"
#include "common/mask_layout.h"

namespace onchip {

struct PrepareMaskConfig {
  static constexpr KernelId kKernel{"prepare_mask", "portable/mask/prepare_mask.cuh"};

  bool operator==(const PrepareMaskConfig&) const = default;
};

struct PrepareMaskParams {
  static constexpr int kThreads = 256;

  View dense;
  PreparedMask prepared;
  bool aligned = false;  // rows are contiguous and start on 16 bytes

  // A CTA takes one span of one band at a time.
  [[nodiscard]] ONCHIP_CONSTEXPR i64 spans() const {
    return prepared.layout.planes() * prepared.layout.bands() * prepared.layout.spans();
  }
};

struct AlignBiasConfig {
  static constexpr KernelId kKernel{"align_bias", "portable/mask/align_bias.cuh"};

  bool wide = false;  // elements have 32 bits

  bool operator==(const AlignBiasConfig&) const = default;
};

// The copy is [batch, queries, heads, columns], dense, with the last key in the last column.
struct AlignBiasParams {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kRunColumns = 256;

  View bias, copy;
  MaskLayout sides;
  int columns = 0;

  // A warp takes one run of a row at a time.
  [[nodiscard]] ONCHIP_CONSTEXPR int runs_in_row() const { return ceil_div(columns, int{kRunColumns}); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 runs() const { return sides.planes() * sides.queries * runs_in_row(); }
};

struct ScreenKeysConfig {
  static constexpr KernelId kKernel{"screen_keys", "portable/mask/screen_keys.cuh"};

  function::Kind function = {};

  bool operator==(const ScreenKeysConfig&) const = default;
};

struct ScreenKeysParams {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;

  View k, v;  // by origin; absent if they lie in pages, and then every key that no row sees counts as spoilt
  View bias;
  PreparedMask mask;
  Visibility visibility;
  Sequences sequences;
  int group_heads = 0;
  int distinct_heads = 0;       // of a group: 1 if the mask and the bias are both broadcast over heads
  bool rows_are_alike = false;  // likewise over queries
  int head_dim = 0;
  int v_dim = 0;
  SpoiltKeys spoilt;
  int warps_in_head = 0;  // one for each word; fewer in pages, where most words may lie past the length
  i64 warps = 0;
};

}  // namespace onchip
