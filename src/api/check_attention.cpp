// The forward and the backward pass, which takes all of the forward's arguments.
#include "api/checks.hpp"
#include "api/struct_size.hpp"

namespace onchip::api {
namespace {

constexpr const char* kOutReason = "the shape of q with the head dim of v";

struct Sizes {
  Rows q, k, v, out;
};

// What each tensor's sizes must be, given those of the tensors ahead of it.
Sizes check_sizes(const onchip_attention_args& args) {
  const bool packed = is_given(args.cu_seqlens_q);
  if (packed != is_given(args.cu_seqlens_k)) {
    refuse(
        {packed ? "cu_seqlens_k" : "cu_seqlens_q", " is missing; give both cu_seqlens_q and cu_seqlens_k, or neither"});
  }
  const Rows q = check_rows({"q"}, args.q, packed);
  const Rows k = check_rows({"k"}, args.k, packed);
  const Rows v = check_rows({"v"}, args.v, packed);
  if (q.heads % k.heads != 0) {
    refuse({"q has ", q.heads, " heads; that must be a multiple of the ", k.heads, " heads of k"});
  }
  return {
      .q = q,
      .k = {packed, q.batch, k.tokens, k.heads, q.dim},
      .v = {packed, q.batch, k.tokens, k.heads, v.dim},
      .out = {packed, q.batch, q.tokens, q.heads, v.dim},
  };
}

void add_sequences(const onchip_attention_args& args, Operands& operands, Attention& problem) {
  const onchip_tensor& offsets = args.cu_seqlens_q;
  if (offsets.rank != 1) refuse({"cu_seqlens_q has rank ", offsets.rank, "; it must have rank 1, [sequences + 1]"});
  if (offsets.shape[0] < 1 || offsets.shape[0] - 1 > kMaxTokens) {
    refuse({"cu_seqlens_q has ", offsets.shape[0], " entries; it must have sequences + 1, from 1 to ", kMaxTokens + 1});
  }
  const Shape shape{1, {offsets.shape[0]}, {kBatch}, "the shape of cu_seqlens_q"};
  problem.batch = static_cast<int>(offsets.shape[0] - 1);
  problem.cu_seqlens_q = operands.add({"cu_seqlens_q"}, args.cu_seqlens_q, kOnlyInt32, shape);
  problem.cu_seqlens_k = operands.add({"cu_seqlens_k"}, args.cu_seqlens_k, kOnlyInt32, shape);
}

Shape slopes_shape(const onchip_tensor& slopes, const Attention& problem) {
  constexpr const char* kReason = "[heads] or [batch, heads]";
  if (slopes.rank == 2) return {2, {problem.batch, problem.heads}, {kBatch, kHead}, kReason};
  return {1, {problem.heads}, {kHead}, kReason};
}

// `results` is how the call uses out and lse.
void add_forward(const onchip_attention_args& args, const Sizes& sizes, Access results, Operands& operands,
                 Attention& problem) {
  problem.device = operands.device();
  problem.batch = sizes.q.batch;
  problem.q_tokens = sizes.q.tokens;
  problem.kv_tokens = sizes.k.tokens;
  problem.heads = sizes.q.heads;
  problem.kv_heads = sizes.k.heads;
  problem.head_dim = sizes.q.dim;
  problem.v_head_dim = sizes.v.dim;

  problem.q = operands.add({"q"}, args.q, kAnyFloat, sizes.q.shape(""));
  const int dtype = problem.q.dtype;
  problem.k = operands.add({"k"}, args.k, type_of_q(dtype), sizes.k.shape("its batch and head dim are those of q"));
  problem.v = operands.add({"v"}, args.v, type_of_q(dtype), sizes.v.shape("only its head dim may differ from k"));
  problem.out = operands.add({"out"}, args.out, type_of_q_or_float32(dtype), sizes.out.shape(kOutReason), results);
  problem.lse = operands.add_optional({"lse"}, args.lse, kOnlyFloat32, sizes.q.lse_shape(), results);
  if (sizes.q.packed) add_sequences(args, operands, problem);
  problem.alibi_slopes = operands.add_optional({"alibi_slopes"}, args.alibi_slopes, kOnlyFloat32,
                                               slopes_shape(args.alibi_slopes, problem));
  problem.sinks = operands.add_optional({"sinks"}, args.sinks, kOnlyFloat32, head_shape(problem.heads));
  problem.dropout_seed_tensor = operands.add_optional({"dropout_seed_tensor"}, args.dropout_seed_tensor, kOnlyInt64,
                                                      {1, {1}, {kDim}, "one seed"});
  check_options(args, problem);
}

void add_gradients(const onchip_backward_args& args, const Sizes& sizes, Operands& operands, Backward& problem) {
  const Attention& forward = problem.forward;
  if (!forward.lse.present()) refuse({"lse is missing; the backward pass needs the LSE of the forward pass"});
  if (is_given(args.d_sinks) && !forward.sinks.present()) refuse({"d_sinks is given without sinks; give both"});

  problem.accumulate = args.accumulate != 0;
  const Types types =
      problem.accumulate ? Types{kOnlyFloat32.bits, " when accumulate is set"} : type_of_q_or_float32(forward.q.dtype);
  problem.d_out = operands.add({"d_out"}, args.d_out, type_of_q(forward.q.dtype), sizes.out.shape(kOutReason));
  problem.d_lse = operands.add_optional({"d_lse"}, args.d_lse, kOnlyFloat32, sizes.q.lse_shape());
  problem.d_q = operands.add_optional({"d_q"}, args.d_q, types, sizes.q.shape("the shape of q"), Access::kWrite);
  problem.d_k = operands.add_optional({"d_k"}, args.d_k, types, sizes.k.shape("the shape of k"), Access::kWrite);
  problem.d_v = operands.add_optional({"d_v"}, args.d_v, types, sizes.v.shape("the shape of v"), Access::kWrite);
  problem.d_sinks =
      operands.add_optional({"d_sinks"}, args.d_sinks, kOnlyFloat32, head_shape(forward.heads), Access::kWrite);
}

// Comes last, so that a caller who copies unreadable tensors and tries again meets no other refusal.
void check_gpu_inputs(const onchip_attention_args& args, const Operands& operands) {
  if (operands.device() == ONCHIP_CPU) return;
  if (args.q.dtype == ONCHIP_FLOAT32) {
    refuse({"q has dtype float32; on a GPU it must be float16 or bfloat16"}, ONCHIP_UNSUPPORTED);
  }
  operands.check_readable({"q"}, args.q);
  operands.check_readable({"k"}, args.k);
  operands.check_readable({"v"}, args.v);
}

}  // namespace

Attention check(const onchip_attention_args* args, Purpose purpose) {
  const Sizes sizes = check_sizes(check_arguments("args", args, "onchip_attention_args_init"));
  Operands operands(purpose, {"q"}, args->q.device);
  Attention problem;
  add_forward(*args, sizes, Access::kWrite, operands, problem);
  operands.check_overlaps();
  check_gpu_inputs(*args, operands);
  return problem;
}

Backward check(const onchip_backward_args* args, Purpose purpose) {
  check_arguments("args", args, "onchip_backward_args_init");
  const onchip_attention_args& forward = check_arguments("forward", args->forward, "onchip_attention_args_init");
  const Sizes sizes = check_sizes(forward);
  Operands operands(purpose, {"q"}, forward.q.device);
  Backward problem;
  add_forward(forward, sizes, Access::kRead, operands, problem.forward);
  add_gradients(*args, sizes, operands, problem);
  operands.check_overlaps();
  check_gpu_inputs(forward, operands);
  operands.check_readable({"d_out"}, args->d_out);
  return problem;
}

}  // namespace onchip::api
