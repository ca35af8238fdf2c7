// The configs and arguments of the kernels before and after the backward kernel.
#pragma once

#include "common/backward_work.h"
#include "common/mask_layout.h"
#include "common/score_mod.h"

namespace onchip {

struct PreprocessConfig {
  static constexpr KernelId kKernel{"backward_preprocess", "portable/backward/preprocess.cuh"};

  int dtype = kBFloat16;
  int width = 1;  // elements that a lane reads at once
  ScoreKind score;

  bool operator==(const PreprocessConfig&) const = default;
};

struct PostprocessConfig {
  static constexpr KernelId kKernel{"backward_postprocess", "portable/backward/postprocess.cuh"};

  int width = 1;  // elements that a lane writes at once
  int rows = 0;   // in a block of the sums of dQ
  int slabs = 0;

  bool operator==(const PostprocessConfig&) const = default;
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
};

// The preprocess writes each row's RowSoftmax and delta = out . d_out - d_lse, and zeroes the counters.
struct PreprocessParams {
  static constexpr int kThreads = 256;
  static constexpr int kLanesPerRow = 8;
  static constexpr int kTokensPerGroup = 4;

  View out, d_out, d_lse, delta;
  i64 groups = 0;  // of tokens of one head
  int tokens = 0;
  int heads = 0;
  int dim = 0;
  u32* counters = nullptr;
  i64 counter_count = 0;
  RowSoftmaxParams softmax;
};

// The postprocess writes the gradients that the other kernels left in parts. Its CTAs take the jobs in this order.
struct PostprocessParams {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kHeadsPerWarp = 4;

  struct Sinks {
    View sinks, d_sinks, lse, delta;
    int ctas = 0;  // one for each head
  };

  struct Queries {
    QuerySums sums;
    View d_q;
    float scale = 1;
    int dim = 0;
    i64 warps = 0;  // each takes two tokens of a few heads
    int ctas = 0;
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
  Sinks sinks;
  Queries queries;
  Splits keys, values;
};

}  // namespace onchip
