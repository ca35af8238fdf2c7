// The forward kernel's argument.
#pragma once

#include "common/forward_work.h"
#include "common/key_source.h"
#include "common/quantized.h"
#include "common/score_mod.h"
#include "sm90/common/mask_params.h"
#include "sm90/common/tensor_map.h"

namespace onchip {

// Of plain E4M3 inputs. The batch is the sequence, and the heads are KV heads.
struct Descales {
  View q, k, v;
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
  Descales descales;
  int promotion_blocks = 0;  // between accumulator promotions, in 8 bits
  PagedInputs paged;
  MaskParams masks;
  i64 lse_rest_bytes = 0;  // from a split's LSE to what rounding took from it, under a bias
  TreeMask tree;
};

}  // namespace onchip
