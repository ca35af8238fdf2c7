// Calls after their arguments were checked, in the one form that the planner and the backends take.
#pragma once

#include <cstdint>
#include <vector>

#include "common/view.h"
#include "common/visibility.h"
#include "onchip/onchip.h"

namespace onchip {

static_assert(kFloat32 == ONCHIP_FLOAT32 && kFloat16 == ONCHIP_FLOAT16 && kBFloat16 == ONCHIP_BFLOAT16);

constexpr int element_bytes(int dtype) {
  if (dtype == ONCHIP_INT64) return 8;
  return dtype == ONCHIP_FLOAT16 || dtype == ONCHIP_BFLOAT16 ? 2 : 4;
}

struct Attention {
  int device = ONCHIP_CPU;
  int batch = 0;      // sequences, packed or not
  int q_tokens = 0;   // the length of q's token side: of one sequence, or of all when packed
  int kv_tokens = 0;  // likewise for k and v
  int max_q_len = 0;  // the lengths above, or the caller's hints when packed and given: for planning only
  int max_kv_len = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int v_head_dim = 0;

  View q, k, v, out, lse;
  View cu_seqlens_q, cu_seqlens_k;  // batch + 1 entries, batch_stride apart; verified only for the CPU
  View alibi_slopes;                // batch_stride steps over sequences, also when packed
  View sinks;

  float scale = 0;
  float softcap = 0;  // 0: off
  Visibility visibility;

  float dropout = 0;
  uint64_t dropout_seed = 0;
  View dropout_seed_tensor;
  bool deterministic = false;

  [[nodiscard]] bool packed() const { return cu_seqlens_q.present(); }
};

struct Backward {
  Attention forward;
  View d_out, d_lse, d_q, d_k, d_v, d_sinks;
  bool accumulate = false;
};

struct Merge {
  struct Part {
    View out, lse;
  };

  int device = ONCHIP_CPU;
  int batch = 0;  // 1 when packed
  int tokens = 0;
  int heads = 0;
  int dim = 0;
  std::vector<Part> parts;
  Part result;
};

}  // namespace onchip
