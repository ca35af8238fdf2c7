// The tensors that attention, paged attention and the quantiser have in common.
#pragma once

#include "api/operands.hpp"

namespace onchip::api {

struct Inputs {
  template <typename Args>
  explicit Inputs(const Args& args)
      : q(args.q), k(args.k), v(args.v), cu_seqlens_q(args.cu_seqlens_q), cu_seqlens_k(args.cu_seqlens_k) {}

  const onchip_tensor &q, &k, &v, &cu_seqlens_q, &cu_seqlens_k;
};

// What each tensor's sizes must be, given those of the tensors ahead of it.
struct Sizes {
  Rows q, k, v;

  [[nodiscard]] Shape out_shape() const {
    return Rows{q.packed, q.batch, q.tokens, q.heads, v.dim}.shape("the shape of q with the head dim of v");
  }
};

// Whether the elements that both tensors have are the same ones.
inline bool start_alike(const View& a, const View& b) {
  return a.data == b.data && a.dtype == b.dtype && a.batch_stride == b.batch_stride &&
         a.token_stride == b.token_stride && a.head_stride == b.head_stride && a.dim_stride == b.dim_stride;
}

void check_groups(const Rows& q, Name name, const Rows& k);
Sizes check_sizes(const Inputs& inputs);

// Sets the device and the sizes of `problem`, and adds q and cu_seqlens_q.
void add_queries(const Inputs& inputs, const Sizes& sizes, Types types, Operands& operands, Attention& problem);

// Adds k, v and cu_seqlens_k, for keys that are not in pages.
void add_keys(const Inputs& inputs, const Sizes& sizes, Operands& operands, Attention& problem);

// Adds out and lse, which the call uses as `results` says, and the descales, slopes, sinks, seed, indices and
// functions, and checks the options.
void add_results_and_options(const onchip_attention_args& args, const Sizes& sizes, Access results, Operands& operands,
                             Attention& problem);

// Comes last, so that a caller who copies unreadable tensors and tries again meets no other refusal.
void check_gpu_inputs(const Inputs& inputs, const Operands& operands);

}  // namespace onchip::api
