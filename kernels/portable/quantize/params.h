// The configs and the argument of the centres kernel and of the quantiser.
#pragma once

#include "common/divisor.h"
#include "common/quantize_recipe.h"
#include "common/view.h"

namespace onchip {

struct CentresConfig {
  static constexpr KernelId kKernel{"centres", "portable/quantize/centres.cuh"};

  int dtype = kBFloat16;
  int depth = 0;

  bool operator==(const CentresConfig&) const = default;
};

// A tile is one head of a block of tokens. In shared memory each row is followed by 16 spare bytes.
struct QuantizeConfig {
  static constexpr KernelId kKernel{"quantize", "portable/quantize/quantize.cuh"};
  static constexpr int kWarps = kQuantizedBlockKeys / 32;

  int dtype = kBFloat16;
  int depth = 0;
  int v_columns = 0;

  bool operator==(const QuantizeConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int v_width() const { return round_up(v_columns, 32); }
  [[nodiscard]] ONCHIP_CONSTEXPR int width() const { return max(depth, v_width()); }
  [[nodiscard]] ONCHIP_CONSTEXPR int tile_bytes() const { return kQuantizedBlockKeys * (2 * width() + 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    return tile_bytes() + 4 * kCentres * depth + kQuantizedBlockKeys + 96;
  }
};

struct QuantizeParams {
  static constexpr int kCentresThreads = 128;

  struct Tensor {
    View input;  // by origin: see Sequence
    int dim = 0;
    Divisor heads;
    Divisor blocks;  // of a sequence that is not packed
    u8* operand = nullptr;
  };

  Tensor q, k, v;
  QueryScale* q_scales = nullptr;
  KeyBlock* key_blocks = nullptr;
  float* v_centres = nullptr;
  Sequences sequences;
  QuantizedLayout layout;
  Divisor group;          // query heads to a KV head
  int kv_tiles = 0;       // V has so many, then K; the rest are Q's
  int v_centre_ctas = 0;  // of the centres kernel

  [[nodiscard]] ONCHIP_CONSTEXPR u8* centre_rows(i64 block, int centre) const {
    return k.operand + block * layout.k_block_bytes() + (kQuantizedBlockKeys + 2 * centre) * layout.depth;
  }
};

}  // namespace onchip
