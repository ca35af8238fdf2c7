#include "api/attention_operands.hpp"

#include "api/checks.hpp"
#include "api/function_operands.hpp"

namespace onchip::api {
namespace {

Shape slopes_shape(const onchip_tensor& slopes, const Attention& problem) {
  constexpr const char* kReason = "[heads] or [batch, heads]";
  if (slopes.rank == 2) return {2, {problem.batch, problem.heads}, {kBatch, kHead}, kReason};
  return {1, {problem.heads}, {kHead}, kReason};
}

void add_indices(const onchip_attention_args& args, const Rows& q, Operands& operands, Attention& problem) {
  const auto refuse_beside = [](bool given, const char* name) {
    if (given) refuse({"indices is given with ", name, "; sparse attention takes no ", name});
  };
  refuse_beside(is_given(args.mask), "mask");
  refuse_beside(is_given(args.bias), "bias");
  refuse_beside(is_given(args.alibi_slopes), "alibi_slopes");
  refuse_beside(problem.dropout != 0, "dropout");
  refuse_beside(problem.eight_bits(), "8-bit precision");
  const int rank = q.packed ? 3 : 4;
  const char* sides = q.packed ? "[tokens, kv_heads or 1, top_k]" : "[batch, q_len, kv_heads or 1, top_k]";
  check_rank({"indices"}, args.indices, rank, sides);
  problem.top_k = check_side({"indices"}, args.indices, rank - 1, "top_k", 0);
  const int heads = args.indices.shape[rank - 2] == 1 ? 1 : problem.kv_heads;
  const Rows rows{q.packed, q.batch, q.tokens, heads, problem.top_k};
  problem.indices = operands.add({"indices"}, args.indices, kOnlyInt32, rows.shape(sides));
}

void add_descales(const onchip_attention_args& args, Operands& operands, Attention& problem) {
  const auto add = [&](Name name, const onchip_tensor& descale) {
    if (!problem.descaled()) {
      if (!is_given(descale)) return View{};
      refuse({name, " is given, but q has dtype ", dtype_name(problem.q.dtype), "; only float8_e4m3 has descales"});
    }
    if (!is_given(descale)) {
      refuse({"q has dtype float8_e4m3 and ", name, " is missing; give q_descale, k_descale and v_descale"});
    }
    const Shape shape{
        2, {problem.batch, problem.kv_heads}, {kBatch, kHead}, "[batch or sequences, kv_heads], where a side may be 1"};
    return operands.add(name, descale, kOnlyFloat32, broadcast(shape, descale));
  };
  problem.q_descale = add({"q_descale"}, args.q_descale);
  problem.k_descale = add({"k_descale"}, args.k_descale);
  problem.v_descale = add({"v_descale"}, args.v_descale);
}

}  // namespace

void check_groups(const Rows& q, Name name, const Rows& k) {
  if (q.heads % k.heads != 0) {
    refuse({"q has ", q.heads, " heads; that must be a multiple of the ", k.heads, " heads of ", name});
  }
}

Sizes check_sizes(const Inputs& inputs) {
  const bool packed = check_pair("cu_seqlens_q", inputs.cu_seqlens_q, "cu_seqlens_k", inputs.cu_seqlens_k);
  const Rows q = check_rows({"q"}, inputs.q, packed);
  const Rows k = check_rows({"k"}, inputs.k, packed);
  const Rows v = check_rows({"v"}, inputs.v, packed);
  check_groups(q, {"k"}, k);
  return {.q = q, .k = {packed, q.batch, k.tokens, k.heads, q.dim}, .v = {packed, q.batch, k.tokens, k.heads, v.dim}};
}

void add_queries(const Inputs& inputs, const Sizes& sizes, Types types, Operands& operands, Attention& problem) {
  problem.device = operands.device();
  problem.batch = sizes.q.packed ? check_sequence_count({"cu_seqlens_q"}, inputs.cu_seqlens_q) : sizes.q.batch;
  problem.q_tokens = sizes.q.tokens;
  problem.kv_tokens = sizes.k.tokens;
  problem.heads = sizes.q.heads;
  problem.kv_heads = sizes.k.heads;
  problem.head_dim = sizes.q.dim;
  problem.v_head_dim = sizes.v.dim;
  problem.q = operands.add({"q"}, inputs.q, types, sizes.q.shape(""));
  problem.cu_seqlens_q =
      operands.add_optional({"cu_seqlens_q"}, inputs.cu_seqlens_q, kOnlyInt32, offsets_shape(problem.batch));
}

void add_keys(const Inputs& inputs, const Sizes& sizes, Operands& operands, Attention& problem) {
  const Types types = type_of_q(problem.q.dtype);
  problem.k = operands.add({"k"}, inputs.k, types, sizes.k.shape("its batch and head dim are those of q"));
  problem.v = operands.add({"v"}, inputs.v, types, sizes.v.shape("only its head dim may differ from k"));
  problem.v_in_k = problem.v_head_dim <= problem.head_dim && start_alike(problem.k, problem.v);
  problem.cu_seqlens_k =
      operands.add_optional({"cu_seqlens_k"}, inputs.cu_seqlens_k, kOnlyInt32, offsets_shape(problem.batch));
}

void add_results_and_options(const onchip_attention_args& args, const Sizes& sizes, Access results, Operands& operands,
                             Attention& problem) {
  add_descales(args, operands, problem);
  const bool any_type = is_quantized(problem.q.dtype) || problem.descaled();
  const Types out_types = any_type ? kAnyFloat : type_of_q_or_float32(problem.q.dtype);
  problem.out = operands.add({"out"}, args.out, out_types, sizes.out_shape(), results);
  problem.lse = operands.add_optional({"lse"}, args.lse, kOnlyFloat32, sizes.q.lse_shape(), results);
  problem.alibi_slopes = operands.add_optional({"alibi_slopes"}, args.alibi_slopes, kOnlyFloat32,
                                               slopes_shape(args.alibi_slopes, problem));
  problem.sinks = operands.add_optional({"sinks"}, args.sinks, kOnlyFloat32, head_shape(problem.heads));
  problem.dropout_seed_tensor = operands.add_optional({"dropout_seed_tensor"}, args.dropout_seed_tensor, kOnlyInt64,
                                                      {1, {1}, {kDim}, "one seed"});
  check_options(args, problem);
  if (is_given(args.indices)) add_indices(args, sizes.q, operands, problem);
  if (args.score_mod != nullptr || args.mask_mod != nullptr) add_functions(args, operands, problem);
}

void check_gpu_inputs(const Inputs& inputs, const Operands& operands) {
  operands.check_gpu_type({"q"}, inputs.q);
  operands.check_readable({"q"}, inputs.q);
  operands.check_readable({"k"}, inputs.k);
  operands.check_readable({"v"}, inputs.v);
}

}  // namespace onchip::api
