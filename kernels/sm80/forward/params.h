// The config and argument of the forward kernel on mma.sync.
#pragma once

#include "common/forward_work.h"
#include "common/key_lists.h"
#include "common/key_source.h"
#include "common/quantized.h"
#include "common/score_mod.h"
#include "common/tile_shape.h"
#include "sm80/common/mask_params.h"

namespace onchip::sm80 {

struct ForwardTiling {
  int warps = 4;
  int warp_rows = 16;    // or 32, which reads K and V from shared memory half as often
  int keys = 64;         // in a block
  int held_columns = 0;  // the first of Q, which are kept in registers and not in shared memory

  bool operator==(const ForwardTiling&) const = default;
};

// What the quantiser noted for the block of 96 keys that holds the current ones.
struct alignas(128) BlockNotes {
  KeyBlock keys;
  ValueBlock values;
};

struct ForwardConfig {
  static constexpr KernelId kKernel{"forward_sm80", "sm80/forward/forward.cuh", true};
  static constexpr int kListedBlocks = 4;  // whose keys shared memory remembers, under `indices`

  int dtype = kBFloat16;
  int head_dim = 128;
  int v_dim = 128;
  bool v_in_k = false;  // V is the first channels of K, and is not loaded
  bool aligned_out = true;
  bool chunked = false;
  KeySource source;
  ScoreKind score;
  ForwardTiling tiling;
  EightBits eight_bits = {};  // INT8 alone; P and V are then BF16

  bool operator==(const ForwardConfig&) const = default;

  // Wide values do not fit a warp's registers, nor many wide queries the shared memory, so two warps share their rows.
  // Each takes half of the columns of Q and K, and then of V.
  [[nodiscard]] ONCHIP_CONSTEXPR int sharers() const { return v_dim > 256 || head_dim > 384 ? 2 : 1; }
  // In 16-bit columns.
  [[nodiscard]] ONCHIP_CONSTEXPR int depth() const {
    return eight_bits.present() ? round_up(head_dim, 32) / 2 : round_up(head_dim, 16 * sharers());
  }
  // In INT8, a block's keys are followed by a unit of rows that begins with their centres.
  [[nodiscard]] ONCHIP_CONSTEXPR int key_rows() const { return tiling.keys + (eight_bits.present() ? 16 : 0); }
  [[nodiscard]] ONCHIP_CONSTEXPR int warp_columns() const {
    return sharers() == 1 ? round_up(v_dim, 16) : round_up(v_dim, 2 * kSlabColumns) / 2;
  }
  [[nodiscard]] ONCHIP_CONSTEXPR int v_columns() const { return sharers() * warp_columns(); }
  [[nodiscard]] ONCHIP_CONSTEXPR int k_columns() const { return v_in_k ? max(depth(), v_columns()) : depth(); }

  [[nodiscard]] ONCHIP_CONSTEXPR bool indexed() const { return source.layout == kIndexedKeys; }
  [[nodiscard]] ONCHIP_CONSTEXPR int rows() const { return tiling.warps / sharers() * tiling.warp_rows; }
  [[nodiscard]] ONCHIP_CONSTEXPR int threads() const { return 32 * tiling.warps; }

  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    const int keys = tiling.keys;
    return tile_bytes(rows(), depth() - tiling.held_columns) + tile_bytes(key_rows(), k_columns()) +
           (eight_bits.present() ? static_cast<int>(sizeof(BlockNotes)) : 0) +
           tile_bytes(keys, v_in_k ? k_columns() : v_columns()) + tile_bytes(rows(), keys * bias_width(score.bias)) +
           (sharers() - 1) * tiling.warps * 16 * keys * 4 + (indexed() ? kListedBlocks * keys * 4 : 0) +
           kSchedulerBytes;
  }
};

struct ForwardParams {
  ForwardWork work;
  View q;
  StoredRows k, v;
  View rope;
  bool static_scales = false;
  Pages pages;
  const int* table_rows = nullptr;  // the row of the page table for each sequence, if not its own
  KeyLists lists;
  View out, lse, sinks;
  i64 out_split_stride = 0;  // each split writes a result of its own
  i64 lse_split_stride = 0;
  i64 lse_rest_bytes = 0;  // from a split's LSE to what rounding took from it, under a bias
  ScoreParams score;
  DropoutParams dropout;
  MaskParams masks;
  TreeMask tree;
  QuantizedInputs quantized;
};

}  // namespace onchip::sm80
