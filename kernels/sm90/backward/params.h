// The arguments of the backward kernels.
#pragma once

#include "common/backward_work.h"
#include "common/score.h"
#include "sm90/common/mask_params.h"

namespace onchip {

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

// The first kernel: each row's RowSoftmax and delta = out . d_out - d_lse, and zeroed counters.
struct DeltaParams {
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

struct BackwardParams {
  TensorMap q, k, v, d_out;
  BackwardWork work;
  Tickets tickets;
  QuerySums d_q;
  View delta;
  const RowSoftmax* softmaxes = nullptr;  // laid out like delta
  View d_k, d_v;
  i64 d_k_split_stride = 0;  // each split writes a part of its own
  i64 d_v_split_stride = 0;
  bool accumulate = false;
  bool deterministic = false;
  float scale = 1;
  float inverse_gain = 1;
  ScoreParams score;
  DropoutParams dropout;
  MaskParams masks;
};

// The last kernel writes the gradients that the others left in parts. Its blocks take the jobs in this order.
struct GatherParams {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kHeadsPerWarp = 4;

  struct Sinks {
    View sinks, d_sinks, lse, delta;
    int blocks = 0;  // one for each head
  };

  struct Queries {
    QuerySums sums;
    View d_q;
    float scale = 1;
    int dim = 0;
    i64 warps = 0;  // each takes two tokens of a few heads
    int blocks = 0;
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
    int blocks = 0;
  };

  Sequences sequences;
  int heads = 0;
  bool accumulate = false;
  Sinks sinks;
  Queries queries;
  Splits keys, values;
};

}  // namespace onchip
