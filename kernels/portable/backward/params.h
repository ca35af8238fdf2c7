// The configs and arguments of the kernels before and after the backward kernel.
#pragma once

#include "common/backward_work.h"
#include "common/bias_gradient_work.h"
#include "common/key_centres.h"
#include "common/key_lists.h"
#include "common/mask_layout.h"
#include "common/score_mod.h"

namespace onchip {

struct PreprocessConfig {
  static constexpr KernelId kKernel{"backward_preprocess", "portable/backward/preprocess.cuh"};

  int dtype = kBFloat16;
  int width = 1;  // elements that a lane reads at once
  ScoreKind score;
  bool indexed = false;
  int halves = 1;  // of the backward kernel

  bool operator==(const PreprocessConfig&) const = default;

  // A CTA of this size leaves no room for another on its SM.
  [[nodiscard]] ONCHIP_CONSTEXPR int most_threads() const {
    return score.bias != 0 || score.function.code != 0 ? 768 : 1024;
  }
};

struct PostprocessConfig {
  static constexpr KernelId kKernel{"backward_postprocess", "portable/backward/postprocess.cuh"};

  int width = 1;  // elements that a lane writes at once
  int rows = 0;   // in a block of the sums of dQ
  int slabs = 0;
  bool corrects = false;  // adds a multiple of the KeyCentres to dQ
  int halves = 1;         // of the backward kernel; `slabs` are those of one

  bool operator==(const PostprocessConfig&) const = default;
};

// Whether an LSE differs from its row's sink only by rounding.
ONCHIP_CONSTEXPR bool is_all_sink(float lse, float sink) {
  return max(lse - sink, sink - lse) <= max(lse, -lse) * 0x1p-21F;
}

// Numbers groups of tokens of one head, roughly in the order in which the backward kernel reaches them: by batch entry,
// band of heads, token, and head within the band.
struct RowOrder {
  struct Item {
    int batch, group, head;
  };

  Divisor band{1};    // heads
  Divisor groups{1};  // of a head
  Divisor bands{1};   // of a batch entry
  int size = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR Item at(int index) const {
    const int rest = band.floor(index), line = groups.floor(rest);
    return {bands.floor(line), groups.remainder(rest), bands.remainder(line) * band.value() + band.remainder(index)};
  }
};

struct RowSoftmaxParams {
  View q, k;  // by origin: see Sequence
  View lse, d_out, d_lse, sinks, bias;
  PreparedMask mask;
  Sequences sequences;
  Visibility visibility;
  ScoreParams score;
  Divisor group_heads{1};
  Divisor heads{1};
  Divisor warps_in_head{1};
  int head_dim = 0;
  int v_dim = 0;
  RowSoftmax* result = nullptr;  // [batch, head, token]
  int warps = 0;
  KeyLists lists;
  float lse_error = 0;  // relative. An LSE that exceeds its recount by more than this covers something else too.
};

// The preprocess zeroes the counters, and writes the KeyCentres, and each row's RowSoftmax and delta = out . d_out -
// d_lse. If deltas are to be computed beside the backward kernel, they get a second launch, and the first marks them as
// pending.
struct PreprocessParams {
  static constexpr int kLanesPerRow = 8;
  static constexpr int kGroupsPerWarp = 32 / kLanesPerRow;
  static constexpr int kTokensPerGroup = 4;

  struct Centres {
    KeyCentres result;
    Divisor kv_heads{1};
    Divisor warps_in_head{1};  // one for each group of channels
    int warps = 0;
  };

  View out, d_out, d_lse, delta;
  RowOrder order;
  // So many CTAs take the groups from `lead` on. The others take those before, and leave their SMs early.
  int staying = 0;
  Divisor staying_stride{1};  // neighbouring SMs share their path to L2
  int lead = 0;
  int row_warps = 0;  // of a CTA. The others find centres, which take few bytes but several trips to memory.
  int tokens = 0;
  int dim = 0;
  u32* counters = nullptr;
  i64 counter_count = 0;
  i64 pending_count = 0;
  RowSoftmaxParams softmax;
  Centres centres;
};

// The postprocess writes the gradients that the other kernels left in parts. Its CTAs take the jobs in this order.
struct PostprocessParams {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kHeadsPerWarp = 4;

  // These CTAs do not wait for the backward kernel to end, but each for the tiles that it needs.
  struct Queries {
    QuerySums sums;
    KeyCentres centres;
    View d_q, d_lse;
    RowOrder order;  // of warps, in which a head stands for one half of kHeadsPerWarp heads
    Divisor group_heads{1};
    int splits = 1;
    int tokens_per_warp = 2;  // at most 8
    float scale = 1;
    int dim = 0;  // of one half
    int ctas = 0;
  };

  struct Sinks {
    View sinks, d_sinks, lse, delta;
    int ctas = 0;  // one for each head
  };

  // The dense float32 parts of dK, of dV, or of the gradient of a bias.
  struct Splits {
    const float* parts = nullptr;
    View result;
    i64 elements = 0;  // in a part
    int count = 0;
    int tokens = 0;
    int heads = 0;
    int dim = 0;
    int ctas = 0;
  };

  Sequences sequences;
  int heads = 0;
  bool accumulate = false;
  Queries queries;
  Sinks sinks;
  Splits keys, values;
};

struct FinishCapturedConfig {
  static constexpr KernelId kKernel{"finish_captured", "portable/backward/finish_captured.cuh"};

  bool operator==(const FinishCapturedConfig&) const = default;
};

struct FinishCapturedParams {
  static constexpr int kThreads = 256;

  CapturedSums sums;
  function::Tensor gradient;
  i64 elements = 0;
  bool accumulate = false;
};

}  // namespace onchip
