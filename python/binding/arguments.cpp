#include "arguments.hpp"

#include <array>
#include <initializer_list>
#include <utility>

#include "fields.hpp"

namespace onchip::python {
namespace {

constexpr int32_t kScoreRank = 4;

struct CallKind {
  std::array<const char*, 3> names;
  int32_t mask_rank;
};
constexpr CallKind kContiguous{{"q", "k", "v"}, kScoreRank};
constexpr CallKind kPaged{{"q", "k_cache", "v_cache"}, 3};

// The shapes of the three quantised operands lie end to end.
nb::object third_of(nb::handle shapes, size_t part) {
  const size_t rank = nb::len(shapes) / 3;
  return shapes[nb::slice(part * rank, (part + 1) * rank)];
}

// Views [batch, heads, length, dim] as the library's [batch, length, heads, dim].
void put_length_first(std::initializer_list<onchip_tensor*> tensors) {
  for (onchip_tensor* tensor : tensors) {
    std::swap(tensor->shape[1], tensor->shape[2]);
    std::swap(tensor->strides[1], tensor->strides[2]);
  }
}

void read_options(OptionReader& option, AttentionArgs& args) {
  option.count("max_seqlen_q"_key, args.max_seqlen_q);
  option.count("max_seqlen_k"_key, args.max_seqlen_k);
  option.real("scale"_key, args.scale);
  option.flag("causal"_key, args.causal);
  option.count("window_left"_key, args.window_left, "window[0]");
  option.count("window_right"_key, args.window_right, "window[1]");
  option.count("chunk"_key, args.chunk);
  option.real("softcap"_key, args.softcap);
  option.real("dropout"_key, args.dropout);
  option.bits("dropout_seed"_key, args.dropout_seed);
  option.flag("deterministic"_key, args.deterministic);
  option.count("max_multiprocessors"_key, args.max_multiprocessors);
  option.precision("precision"_key, args.precision);
}

AttentionArgs read_call(const CallKind& kind, nb::handle inputs, OptionReader& option, nb::handle out, nb::handle lse) {
  AttentionArgs args;
  read_options(option, args);
  const nb::handle quantized_shapes = option.object("quantized_shapes"_key);
  const nb::handle prepared_mask_shape = option.object("prepared_mask_shape"_key);
  const nb::handle heads_first = option.object("heads_first"_key);
  option.finish();

  const auto operand = [&](Key key, size_t part) {
    if (!quantized_shapes) return read_tensor(field(inputs, key), kind.names[part]);
    return read_opaque(field(inputs, key), kind.names[part], ONCHIP_QUANTIZED, third_of(quantized_shapes, part));
  };
  args.q = operand("q"_key, 0);
  args.k = operand("k"_key, 1);
  args.v = operand("v"_key, 2);
  args.sinks = tensor_field(inputs, "sinks"_key);
  args.alibi_slopes = tensor_field(inputs, "alibi_slopes"_key);
  args.cu_seqlens_q = tensor_field(inputs, "cu_seqlens_q"_key);
  args.cu_seqlens_k = tensor_field(inputs, "cu_seqlens_k"_key);
  args.dropout_seed_tensor = read_tensor(field(inputs, "dropout_seed_tensor"_key), "dropout_seed");
  const nb::object mask = field(inputs, "mask"_key);
  args.mask = with_rank(prepared_mask_shape ? read_opaque(mask, "mask", ONCHIP_PREPARED_MASK, prepared_mask_shape)
                                            : read_tensor(mask, "mask"),
                        kind.mask_rank);
  args.bias = with_rank(tensor_field(inputs, "bias"_key), kScoreRank);
  args.indices = tensor_field(inputs, "indices"_key);
  args.out = read_tensor(out, "out");
  args.lse = read_tensor(lse, "lse");
  if (heads_first) put_length_first({&args.q, &args.k, &args.v, &args.out});
  return args;
}

// The library's own refusal would name C functions.
void refuse_plain_fp8(const onchip_tensor& tensor, const char* name) {
  if (tensor.dtype != ONCHIP_FLOAT8_E4M3) return;
  fail(PyExc_TypeError,
       "%s has type float8_e4m3fn; pass unquantised tensors through onchip.quantize, or use onchip.compat.fa3, "
       "which takes E4M3 tensors with their descales",
       name);
}

template <class Args>
void read_pages(nb::handle pages, OptionReader& option, Args& args) {
  args.page_table = tensor_field(pages, "page_table"_key);
  args.kv_lens = tensor_field(pages, "kv_lens"_key);
  args.k_scale = with_rank(tensor_field(pages, "k_scale"_key), 1);
  args.v_scale = with_rank(tensor_field(pages, "v_scale"_key), 1);
  args.k_rope_cache = tensor_field(pages, "k_rope_cache"_key);
  option.flag("unit_scales"_key, args.unit_scales);
}

}  // namespace

AttentionArgs read_attention(nb::handle inputs, const nb::dict& options, nb::handle out, nb::handle lse) {
  OptionReader option(options);
  const AttentionArgs args = read_call(kContiguous, inputs, option, out, lse);
  refuse_plain_fp8(args.q, "q");
  refuse_plain_fp8(args.k, "k");
  refuse_plain_fp8(args.v, "v");
  return args;
}

BackwardArgs read_backward(const AttentionArgs& forward, const nb::dict& options, nb::handle gradients,
                           bool accumulate) {
  BackwardArgs args(forward);
  args.accumulate = accumulate;
  args.d_out = tensor_field(gradients, "d_out"_key);
  args.d_lse = tensor_field(gradients, "d_lse"_key);
  args.d_q = tensor_field(gradients, "d_q"_key);
  args.d_k = tensor_field(gradients, "d_k"_key);
  args.d_v = tensor_field(gradients, "d_v"_key);
  args.d_sinks = tensor_field(gradients, "d_sinks"_key);
  args.d_bias = with_rank(tensor_field(gradients, "d_bias"_key), kScoreRank);
  if (OptionReader(options).object("heads_first"_key)) put_length_first({&args.d_out, &args.d_q, &args.d_k, &args.d_v});
  return args;
}

QuantizeArgs read_quantize(nb::handle inputs) {
  QuantizeArgs args;
  args.q = tensor_field(inputs, "q"_key);
  args.k = tensor_field(inputs, "k"_key);
  args.v = tensor_field(inputs, "v"_key);
  args.cu_seqlens_q = tensor_field(inputs, "cu_seqlens_q"_key);
  args.cu_seqlens_k = tensor_field(inputs, "cu_seqlens_k"_key);
  return args;
}

PagedArgs read_paged(nb::handle inputs, const nb::dict& options, nb::handle pages, nb::handle out, nb::handle lse,
                     AttentionArgs& attention) {
  PagedArgs args(attention);
  OptionReader option(options);
  option.flag("share_prefixes"_key, args.share_prefixes);
  read_pages(pages, option, args);
  attention = read_call(kPaged, inputs, option, out, lse);
  return args;
}

AppendArgs read_append(nb::handle new_tokens, nb::handle k_cache, nb::handle v_cache, nb::handle pages,
                       const nb::dict& options, nb::handle q_out) {
  AppendArgs args;
  args.k = tensor_field(new_tokens, "k"_key);
  args.v = tensor_field(new_tokens, "v"_key);
  args.q = tensor_field(new_tokens, "q"_key);
  args.cu_seqlens = tensor_field(new_tokens, "cu_seqlens"_key);
  args.positions = tensor_field(new_tokens, "positions"_key);
  args.rotary_cos = tensor_field(new_tokens, "rotary_cos"_key);
  args.rotary_sin = tensor_field(new_tokens, "rotary_sin"_key);
  args.slots = tensor_field(new_tokens, "slots"_key);
  args.k_cache = read_tensor(k_cache, "k_cache");
  args.v_cache = read_tensor(v_cache, "v_cache");
  args.q_out = read_tensor(q_out, "q_out");
  OptionReader option(options);
  option.flag("rotary_interleaved"_key, args.rotary_interleaved);
  option.count("rotary_offset"_key, args.rotary_offset);
  read_pages(pages, option, args);
  option.finish();
  return args;
}

onchip_tensor read_mask(nb::handle mask) { return with_rank(read_tensor(mask, "mask"), kScoreRank); }

}  // namespace onchip::python
