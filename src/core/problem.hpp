// Calls after their arguments were checked, in the one form that the planner and the backends take.
#pragma once

#include <cstdint>
#include <vector>

#include "common/key_source.h"
#include "common/mask_layout.h"
#include "common/view.h"
#include "common/visibility.h"
#include "core/function.hpp"
#include "onchip/onchip.h"

namespace onchip {

static_assert(kFloat32 == ONCHIP_FLOAT32 && kFloat16 == ONCHIP_FLOAT16 && kBFloat16 == ONCHIP_BFLOAT16 &&
              kE4M3 == ONCHIP_FLOAT8_E4M3 && kInt8 == ONCHIP_INT8);

constexpr int element_bytes(int dtype) {
  if (dtype == ONCHIP_INT64) return 8;
  if (dtype == ONCHIP_FLOAT32 || dtype == ONCHIP_INT32) return 4;
  return dtype == ONCHIP_FLOAT16 || dtype == ONCHIP_BFLOAT16 ? 2 : 1;
}

// Of a tensor of int32 or int64.
inline int64_t integer_at(const View& view, int64_t offset) {
  return view.dtype == ONCHIP_INT64 ? view.as<int64_t>()[offset] : view.as<int32_t>()[offset];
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
  View mask, bias;  // tokens are queries and dims keys; a prepared mask has stride 1 on each side that is not broadcast
  View tree_mask;   // of a paged call: its batch is the sequence, and its tokens and dims are both new tokens
  int tree_tokens = 0;
  View indices;  // its heads are KV heads
  int top_k = 0;
  bool v_in_k = false;  // V is the first channels of K

  float scale = 0;
  float softcap = 0;  // 0: off
  Visibility visibility;
  Function score_mod, mask_mod;

  float dropout = 0;
  uint64_t dropout_seed = 0;
  View dropout_seed_tensor;
  bool deterministic = false;
  int max_multiprocessors = 0;  // 0: all

  int qk_type = 0;                       // kE4M3 or kInt8, if Q and K are multiplied in 8 bits
  bool quantizes = false;                // a precision was asked for, on inputs that are not quantised yet
  View q_descale, k_descale, v_descale;  // of E4M3 inputs; the batch is the sequence, and the heads are KV heads

  [[nodiscard]] bool packed() const { return cu_seqlens_q.present(); }
  [[nodiscard]] int tensor_batch() const { return packed() ? 1 : batch; }  // the length of q's batch side
  [[nodiscard]] bool eight_bits() const { return qk_type != 0; }
  [[nodiscard]] bool descaled() const { return q.dtype == kE4M3; }
  [[nodiscard]] bool masked() const { return mask.present() || mask_mod.present(); }
  [[nodiscard]] bool has_functions() const { return score_mod.present() || mask_mod.present(); }

  // MLA, at the dims that a GPU has a kernel for.
  [[nodiscard]] bool absorbed() const {
    return v_in_k &&
           ((v_head_dim == 512 && (head_dim == 576 || head_dim == 512)) || (v_head_dim == 256 && head_dim == 320));
  }
};

struct Backward {
  Attention forward;
  View d_out, d_lse, d_q, d_k, d_v, d_sinks, d_bias;
  bool accumulate = false;
  bool all_keys = false;  // out and lse cover no other keys than k's

  std::span<const onchip_tensor> d_score_tensors = {};  // one for each tensor of score_mod, or none if all are absent
};

struct Quantize {
  Attention inputs;  // the sizes, q, k, v, cu_seqlens and qk_type alone
  void* q_out = nullptr;
  void* k_out = nullptr;
  void* v_out = nullptr;
  bool shifts = true;  // whether any call needs the shifts of the rows of Q
};

// Scales for blocks of an E4M3 cache's channels. The batch is the page, and the dim is the block.
struct CacheBlockScales {
  View scales;
  int channels = 0;  // of a block; 0 without such scales
};

// How a token is stored, beyond the caches and their CacheScales.
struct TokenFormat {
  CacheBlockScales k_blocks, v_blocks;
  View k_rope;  // the last channels of K
  int rope_dim = 0;
  View k_offset;  // added to what the cache holds
};

struct Paged {
  Attention attention;  // the batch of k and v is the page; kv_tokens is the most that the table gives a sequence
  Pages pages;
  CacheScales scales;
  TokenFormat format;
  bool share_prefixes = false;
};

struct Cache {
  View k, v;
  Pages pages;
  CacheScales scales;
  TokenFormat format;
};

struct Append {
  int device = ONCHIP_CPU;
  int batch = 0;   // sequences
  int tokens = 0;  // new ones: of one sequence, or of all when packed
  int heads = 0;   // of q; 0 without it
  int kv_heads = 0;
  int head_dim = 0;
  int v_head_dim = 0;  // 0 without v
  bool packed = false;

  View k, v, q, q_out;
  View cu_seqlens;
  View slots;  // with these, the cache's pages have only their count and size
  Cache cache;

  View cos, sin;  // tokens are positions
  View positions;
  int rotary_positions = 0;
  int rotary_pairs = 0;  // 0: no rotation
  int rotary_offset = 0;
  bool interleaved = false;
};

struct PrepareMask {
  int device = ONCHIP_CPU;
  MaskLayout layout;  // the mask's own sides, which are 1 where it is broadcast
  View mask;
  void* prepared = nullptr;
};

struct Classify {
  int device = ONCHIP_CPU;
  Function mask_mod;
  int batch = 0;
  int heads = 0;
  Lengths lengths;
  int tile_rows = 0;
  int tile_keys = 0;
  View any_kept, all_kept;  // tokens are tiles of rows, and dims tiles of keys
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
