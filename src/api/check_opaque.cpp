// The calls that make opaque operands: quantised inputs and prepared masks.
#include "api/attention_operands.hpp"
#include "api/checks.hpp"
#include "api/struct_size.hpp"
#include "gpu/plan/common.hpp"

namespace onchip::api {

std::array<int64_t, 3> quantized_bytes(const Attention& problem) {
  if (const int dim = max(problem.head_dim, problem.v_head_dim); dim > ONCHIP_MAX_FP8_HEAD_DIM) {
    refuse({"the head dim is ", dim, "; 8-bit attention takes at most ", ONCHIP_MAX_FP8_HEAD_DIM});
  }
  constexpr double kMostPadding = 256;  // the keys that a sequence's first block may add
  const double longest = max(problem.q_tokens, problem.kv_tokens);
  const double tokens = (problem.tensor_batch()) * longest + kMostPadding * (problem.batch + 1);
  if (tokens * problem.heads > 0x1p44) {
    refuse({"batch, heads and length together make ", tokens * problem.heads,
            " rows; 8-bit attention takes at most 2^44"});
  }
  const QuantizedLayout layout = plan::quantized_layout(problem);
  return {layout.q_bytes(), layout.k_bytes(), layout.v_bytes()};
}

Quantize check(const onchip_quantize_args* given, Purpose purpose) {
  const Arguments args("args", given, "onchip_quantize_args_init");
  const Inputs inputs(*args);
  const Sizes sizes = check_sizes(inputs);
  Operands operands(purpose, {"q"}, args->q.device);
  Quantize problem{{}, args->q_out, args->k_out, args->v_out};
  add_queries(inputs, sizes, kAnyFloat, operands, problem.inputs);
  add_keys(inputs, sizes, operands, problem.inputs);
  problem.inputs.qk_type = check_precision(args->precision) == kInt8 ? kInt8 : kE4M3;
  problem.inputs.max_q_len = problem.inputs.q_tokens;
  problem.inputs.max_kv_len = problem.inputs.kv_tokens;
  const auto bytes = quantized_bytes(problem.inputs);
  operands.add_block({"q_out"}, args->q_out, bytes[0], Access::kWrite);
  operands.add_block({"k_out"}, args->k_out, bytes[1], Access::kWrite);
  operands.add_block({"v_out"}, args->v_out, bytes[2], Access::kWrite);
  operands.check_overlaps();
  check_gpu_inputs(inputs, operands);
  return problem;
}

int64_t prepared_bytes(const MaskLayout& layout) {
  const double elements = 1.0 * layout.batch * layout.heads * layout.queries * layout.keys;
  if (elements > 0x1p44) refuse({"mask has ", elements, " elements; a prepared mask may have at most 2^44"});
  return elements == 0 ? 0 : layout.bytes();
}

PrepareMask check(const onchip_tensor* mask, void* prepared, Purpose purpose) {
  if (mask == nullptr) refuse({"mask is null; it must point to a tensor"});
  check_rank({"mask"}, *mask, 4, "[batch, heads, q_len, kv_len]");
  Operands operands(purpose, {"mask"}, mask->device);
  const MaskLayout layout{
      check_side({"mask"}, *mask, 0, "batch size", 0), check_side({"mask"}, *mask, 1, "number of heads", 1),
      check_side({"mask"}, *mask, 2, "number of queries", 0), check_side({"mask"}, *mask, 3, "number of keys", 0)};
  const View dense =
      operands.add({"mask"}, *mask, kOnlyBool, scores_shape(layout.batch, layout.heads, layout.queries, layout.keys));
  operands.add_block({"prepared"}, prepared, prepared_bytes(layout), Access::kWrite);
  operands.check_overlaps();
  return {operands.device(), layout, dense, prepared};
}

}  // namespace onchip::api
