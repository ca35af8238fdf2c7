// The argument of the centres kernel and of the quantiser, and the shape of their blocks of threads.
#pragma once

#include "common/divisor.h"
#include "common/quantize_recipe.h"
#include "common/view.h"

namespace onchip {

// A tile is one head of a block of tokens. In shared memory each row is followed by 16 spare bytes.
struct QuantizeTiling {
  int depth = 0;
  int v_columns = 0;
  int block_keys = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR int warps() const { return block_keys % 64 == 0 ? 4 : 3; }
  [[nodiscard]] ONCHIP_CONSTEXPR int v_width() const { return round_up(v_columns, 32); }
  [[nodiscard]] ONCHIP_CONSTEXPR int width() const { return greater(depth, v_width()); }
  [[nodiscard]] ONCHIP_CONSTEXPR int tile_bytes() const { return block_keys * (2 * width() + 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const { return tile_bytes() + 4 * depth + 48; }

  // One for each group of samples and pair of channels.
  [[nodiscard]] ONCHIP_CONSTEXPR int centres_threads() const { return recipe::kSampleGroups * width() / 2; }
};

struct QuantizeParams {
  struct Tensor {
    View input;  // by origin: see Sequence
    int dim = 0;
    Divisor heads;
    Divisor blocks;  // of a sequence that is not packed
    u8* numbers = nullptr;
    void* scales = nullptr;
    float* centres = nullptr;
  };

  Tensor q, k, v;
  Sequences sequences;
  QuantizedLayout layout;
  Divisor group;     // query heads to a KV head
  int kv_tiles = 0;  // K has so many, then V; the rest are Q's
};

}  // namespace onchip
