// The forward and the backward pass, which takes all of the forward's arguments.
#include "api/attention_operands.hpp"
#include "api/checks.hpp"
#include "api/function_operands.hpp"
#include "api/struct_size.hpp"

namespace onchip::api {
namespace {

constexpr Types kInputTypes{kAnyFloat.bits | 1U << ONCHIP_FLOAT8_E4M3 | 1U << ONCHIP_QUANTIZED |
                            1U << ONCHIP_QUANTIZED_INT8};
constexpr Types kBoolOrPrepared{kOnlyBool.bits | 1U << ONCHIP_PREPARED_MASK};

// An empty tensor of scores becomes an absent one, because a View cannot tell a side of 0 from a broadcast one.
View add_scores(Name name, const onchip_tensor& tensor, Types types, const Shape& shape, Operands& operands,
                Access access = Access::kRead) {
  const View view = operands.add(name, tensor, types, shape, access);
  return is_empty(tensor) && operands.purpose() != Purpose::kPrecompile ? View{} : view;
}

void add_mask_and_bias(const onchip_attention_args& args, Operands& operands, Attention& problem) {
  const auto add = [&](Name name, const onchip_tensor& tensor, Types types) {
    if (!is_given(tensor)) return View{};
    if (problem.packed()) refuse({name, " is given with cu_seqlens_q; a packed batch takes no ", name});
    const Shape shape = scores_shape(problem.batch, problem.heads, problem.q_tokens, problem.kv_tokens);
    return add_scores(name, tensor, types, broadcast(shape, tensor), operands);
  };
  problem.mask = add({"mask"}, args.mask, kBoolOrPrepared);
  problem.bias = add({"bias"}, args.bias, type_of_q_or_float32(problem.q.dtype));
  if (problem.mask.dtype == ONCHIP_PREPARED_MASK) {
    const auto side = [&](int index) { return static_cast<int>(args.mask.shape[index]); };
    operands.add_block({"mask"}, args.mask.data, prepared_bytes({side(0), side(1), side(2), side(3)}), Access::kRead);
  }
}

void check_eight_bits(const onchip_attention_args& args, Operands& operands, const Attention& problem) {
  check_no_dropout_or_bias(args, "8-bit attention");
  if (problem.descaled() && is_given(args.mask))
    refuse({"mask is given; attention on float8_e4m3 inputs takes no mask"});
  const auto bytes = quantized_bytes(problem);
  if (!is_quantized(problem.q.dtype)) return;
  operands.add_block({"q"}, args.q.data, bytes[0], Access::kRead);
  operands.add_block({"k"}, args.k.data, bytes[1], Access::kRead);
  operands.add_block({"v"}, args.v.data, bytes[2], Access::kRead);
}

void add_forward(const onchip_attention_args& args, const Sizes& sizes, Access results, Operands& operands,
                 Attention& problem) {
  add_queries(Inputs(args), sizes, kInputTypes, operands, problem);
  add_keys(Inputs(args), sizes, operands, problem);
  add_results_and_options(args, sizes, results, operands, problem);
  if (problem.eight_bits()) check_eight_bits(args, operands, problem);
  add_mask_and_bias(args, operands, problem);
}

void add_gradients(const onchip_backward_args& args, const onchip_tensor& bias, const Sizes& sizes, Operands& operands,
                   Backward& problem) {
  const Attention& forward = problem.forward;
  if (forward.eight_bits()) {
    constexpr const char* kReason = "; 8-bit attention has no backward pass";
    if (forward.quantizes) refuse({"precision is ", precision_name(forward.qk_type), kReason});
    refuse({"q has dtype ", dtype_name(forward.q.dtype), kReason});
  }
  if (!forward.lse.present()) refuse({"lse is missing; the backward pass needs the LSE of the forward pass"});
  if (is_given(args.d_sinks) && !forward.sinks.present()) refuse({"d_sinks is given without sinks; give both"});
  if (is_given(args.d_bias) && !is_given(bias)) refuse({"d_bias is given without bias; give both"});

  problem.accumulate = args.accumulate != 0;
  const Types types =
      problem.accumulate ? Types{kOnlyFloat32.bits, " when accumulate is set"} : type_of_q_or_float32(forward.q.dtype);
  problem.d_out = operands.add({"d_out"}, args.d_out, type_of_q(forward.q.dtype), sizes.out_shape());
  problem.d_lse = operands.add_optional({"d_lse"}, args.d_lse, kOnlyFloat32, sizes.q.lse_shape());
  problem.d_q = operands.add_optional({"d_q"}, args.d_q, types, sizes.q.shape("the shape of q"), Access::kWrite);
  problem.d_k = operands.add_optional({"d_k"}, args.d_k, types, sizes.k.shape("the shape of k"), Access::kWrite);
  problem.d_v = operands.add_optional({"d_v"}, args.d_v, types, sizes.v.shape("the shape of v"), Access::kWrite);
  problem.d_sinks =
      operands.add_optional({"d_sinks"}, args.d_sinks, kOnlyFloat32, head_shape(forward.heads), Access::kWrite);
  if (is_given(args.d_bias)) {
    Shape shape = broadcast(scores_shape(forward.batch, forward.heads, forward.q_tokens, forward.kv_tokens), bias);
    shape.reason = "the shape of bias";
    problem.d_bias = add_scores({"d_bias"}, args.d_bias, types, shape, operands, Access::kWrite);
  }
  if (args.d_score_tensors != nullptr) add_function_gradients(args.d_score_tensors, operands, problem);
}

}  // namespace

Attention check(const onchip_attention_args* given, Purpose purpose) {
  const Arguments args("args", given, "onchip_attention_args_init");
  const Sizes sizes = check_sizes(Inputs(*args));
  Operands operands(purpose, {"q"}, args->q.device);
  Attention problem;
  add_forward(*args, sizes, Access::kWrite, operands, problem);
  operands.check_overlaps();
  check_gpu_inputs(Inputs(*args), operands);
  return problem;
}

Backward check(const onchip_backward_args* given, Purpose purpose) {
  const Arguments args("args", given, "onchip_backward_args_init");
  const Arguments forward("forward", args->forward, "onchip_attention_args_init");
  const Sizes sizes = check_sizes(Inputs(*forward));
  Operands operands(purpose, {"q"}, forward->q.device);
  Backward problem;
  add_forward(*forward, sizes, Access::kRead, operands, problem.forward);
  add_gradients(*args, forward->bias, sizes, operands, problem);
  problem.all_keys = args->all_keys != 0;
  operands.check_overlaps();
  check_gpu_inputs(Inputs(*forward), operands);
  operands.check_readable({"d_out"}, args->d_out);
  return problem;
}

}  // namespace onchip::api
