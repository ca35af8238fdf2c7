// The forward kernel's argument.
#pragma once

#include "common/forward_work.h"
#include "common/key_source.h"
#include "common/quantized.h"
#include "common/score_mod.h"
#include "sm90/common/mask_params.h"
#include "sm90/common/tensor_map.h"

namespace onchip {

// The parts of block-scaled operands that the tensor maps of Q and K do not cover.
struct QuantizedInputs {
  View q_scales;  // of QueryScale
  const KeyBlock* key_blocks = nullptr;
  const char* values = nullptr;
  const ValueBlock* value_blocks = nullptr;
  const float* v_centres = nullptr;  // null if the values are not centred
  int kv_heads = 0;
  u32 slots = 0;
  int promotion_blocks = 0;  // between accumulator promotions
};

struct PagedInputs {
  TensorMap single_values;  // V again, with boxes of one key
  Pages pages;
  const int* table_rows = nullptr;  // the row of the page table for each sequence, if not its own
  View k, v;                        // for the gatherer, which takes no maps
  int head_dim = 0;
  CacheScales scales;
};

struct ForwardParams {
  TensorMap q, k, v;
  ForwardWork work;
  Tickets tickets;
  View out, lse, sinks;
  i64 out_split_stride = 0;  // each split writes a result of its own
  i64 lse_split_stride = 0;
  ScoreParams score;
  DropoutParams dropout;
  QuantizedInputs quantized;
  PagedInputs paged;
  MaskParams masks;
  i64 lse_rest_bytes = 0;  // from a split's LSE to what rounding took from it, under a bias
  TreeMask tree;
};

}  // namespace onchip
