// The configs and arguments of the quantiser's kernels.
#pragma once

#include "common/divisor.h"
#include "common/quantize_recipe.h"
#include "common/view.h"

namespace onchip {

struct ValueCentresConfig {
  static constexpr KernelId kKernel{"value_centres", "portable/quantize/value_centres.cuh"};
  static constexpr int kThreads = 16 * recipe::kSampleGroups;

  int dtype = kBFloat16;

  bool operator==(const ValueCentresConfig&) const = default;
};

// For K and V. A tile is one head of a block of tokens. In shared memory each row is followed by 16 spare bytes.
struct QuantizeConfig {
  static constexpr KernelId kKernel{"quantize", "portable/quantize/quantize.cuh", true};
  static constexpr int kWarps = kQuantizedBlockKeys / 32;

  int dtype = kBFloat16;  // E4M3 inputs have only their V laid out anew
  int type = kE4M3;       // that K is rounded to
  int depth = 0;
  int v_columns = 0;
  bool for_mma_sync = false;
  bool fits_values = false;  // V then needs K's results, and has a launch of its own

  bool operator==(const QuantizeConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int v_width() const { return round_up(v_columns, 32); }
  [[nodiscard]] ONCHIP_CONSTEXPR int width() const { return max(depth, v_width()); }
  [[nodiscard]] ONCHIP_CONSTEXPR int tile_bytes() const { return kQuantizedBlockKeys * (2 * width() + 16); }
  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const { return tile_bytes() + 4 * (kCentres + 1) * depth + 432; }
  // Several CTAs share an SM, so that some load while others compute.
  [[nodiscard]] ONCHIP_CONSTEXPR int resident_ctas() const { return width() <= 64 ? 10 : width() <= 128 ? 7 : 4; }
};

struct QuantizeParams {
  View k, v;  // by origin: see Sequence
  int head_dim = 0;
  int v_dim = 0;
  Divisor kv_heads;
  Divisor blocks;  // of a sequence that is not packed
  u8* keys = nullptr;
  u8* values = nullptr;
  KeyBlock* key_blocks = nullptr;
  float* v_centres = nullptr;
  Sequences sequences;
  QuantizedLayout layout;
  int tiles = 0;                 // of K, and as many of V
  bool follows_centres = false;  // the kernel before is that for V's centres, which has waited for the inputs
  bool follows_keys = false;     // this launch is V's own
};

struct QuantizeQueriesConfig {
  static constexpr KernelId kKernel{"quantize_queries", "portable/quantize/queries.cuh"};
  static constexpr int kTokens = 32;  // of one head, in a CTA

  int dtype = kBFloat16;
  int type = kE4M3;
  int depth = 0;

  bool operator==(const QuantizeQueriesConfig&) const = default;
};

struct QuantizeQueriesParams {
  QuantizedInputs inputs;
  Sequences sequences;
  Divisor heads;
  Divisor group;  // query heads to a KV head
  Divisor runs;   // of kTokens, in a sequence or in a whole packed batch
  u8* queries = nullptr;
  QueryScale* scales = nullptr;
};

}  // namespace onchip
