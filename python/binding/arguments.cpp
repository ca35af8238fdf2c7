#include "arguments.hpp"

#include <array>
#include <initializer_list>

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

void put_length_first(std::initializer_list<onchip_tensor*> tensors) {
  for (onchip_tensor* tensor : tensors) swap_length_and_heads(*tensor);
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

void read_functions(OptionReader& option, CallArgs& args) {
  const auto read = [&](Key key, std::unique_ptr<OwnedFunction>& owner) -> const onchip_function* {
    if (const nb::handle form = option.object(key)) owner = std::make_unique<OwnedFunction>(form);
    return owner ? &owner->get() : nullptr;
  };
  args.score_mod = read("score_mod"_key, args.score_function);
  args.mask_mod = read("mask_mod"_key, args.mask_function);
}

CallArgs read_call(const CallKind& kind, Inputs inputs, OptionReader& option, nb::handle out, nb::handle lse) {
  CallArgs args;
  read_options(option, args);
  const nb::handle quantized_shapes = option.object("quantized_shapes"_key);
  const nb::handle prepared_mask_shape = option.object("prepared_mask_shape"_key);
  const nb::handle heads_first = option.object("heads_first"_key);
  int32_t quantized_to = ONCHIP_PRECISION_FP8;
  if (option.has_unread()) {  // so that a call without these pays for no lookup
    option.precision("quantized_to"_key, quantized_to);
    read_functions(option, args);
    option.finish();
  }

  const auto operand = [&](nb::handle source, size_t part) {
    if (!quantized_shapes) return read_tensor(source, kind.names[part]);
    const onchip_dtype dtype = quantized_to == ONCHIP_PRECISION_INT8 ? ONCHIP_QUANTIZED_INT8 : ONCHIP_QUANTIZED;
    return read_opaque(source, kind.names[part], dtype, third_of(quantized_shapes, part));
  };
  args.q = operand(inputs.get<"q">(), 0);
  args.k = operand(inputs.get<"k">(), 1);
  args.v = operand(inputs.get<"v">(), 2);
  args.sinks = inputs.tensor<"sinks">();
  args.alibi_slopes = inputs.tensor<"alibi_slopes">();
  args.cu_seqlens_q = inputs.tensor<"cu_seqlens_q">();
  args.cu_seqlens_k = inputs.tensor<"cu_seqlens_k">();
  args.dropout_seed_tensor = read_tensor(inputs.get<"dropout_seed_tensor">(), "dropout_seed");
  const nb::handle mask = inputs.get<"mask">();
  args.mask = with_rank(prepared_mask_shape ? read_opaque(mask, "mask", ONCHIP_PREPARED_MASK, prepared_mask_shape)
                                            : read_tensor(mask, "mask"),
                        kind.mask_rank);
  args.bias = with_rank(inputs.tensor<"bias">(), kScoreRank);
  args.indices = inputs.tensor<"indices">();
  args.q_descale = with_rank(inputs.tensor<"q_descale">(), 2);
  args.k_descale = with_rank(inputs.tensor<"k_descale">(), 2);
  args.v_descale = with_rank(inputs.tensor<"v_descale">(), 2);
  args.out = read_result(out, "out");
  args.lse = read_result(lse, "lse");
  if (heads_first) put_length_first({&args.q, &args.k, &args.v, &args.out});
  return args;
}

template <class Args>
void read_pages(Pages pages, OptionReader& option, Args& args) {
  args.page_table = pages.tensor<"page_table">();
  args.kv_lens = pages.tensor<"kv_lens">();
  args.k_scale = with_rank(pages.tensor<"k_scale">(), 1);
  args.v_scale = with_rank(pages.tensor<"v_scale">(), 1);
  args.k_rope_cache = pages.tensor<"k_rope_cache">();
  args.k_offset = pages.tensor<"k_offset">();
  option.flag("unit_scales"_key, args.unit_scales);
}

}  // namespace

CallArgs read_attention(Inputs inputs, const nb::dict& options, nb::handle out, nb::handle lse) {
  OptionReader option(options);
  return read_call(kContiguous, inputs, option, out, lse);
}

BackwardArgs read_backward(const AttentionArgs& forward, const nb::dict& options, Gradients gradients) {
  BackwardArgs args(forward);
  args.all_keys = 1;
  args.d_out = gradients.tensor<"d_out">();
  args.d_lse = gradients.tensor<"d_lse">();
  args.d_q = gradients.result<"d_q">();
  args.d_k = gradients.result<"d_k">();
  args.d_v = gradients.result<"d_v">();
  args.d_sinks = gradients.result<"d_sinks">();
  args.d_bias = with_rank(gradients.result<"d_bias">(), kScoreRank);
  if (OptionReader(options).object("heads_first"_key)) put_length_first({&args.d_out, &args.d_q, &args.d_k, &args.d_v});
  return args;
}

QuantizeArgs read_quantize(Inputs inputs, const nb::dict& options) {
  QuantizeArgs args;
  OptionReader option(options);
  option.precision("precision"_key, args.precision);
  option.finish();
  args.q = inputs.tensor<"q">();
  args.k = inputs.tensor<"k">();
  args.v = inputs.tensor<"v">();
  args.cu_seqlens_q = inputs.tensor<"cu_seqlens_q">();
  args.cu_seqlens_k = inputs.tensor<"cu_seqlens_k">();
  return args;
}

PagedArgs read_paged(Inputs inputs, const nb::dict& options, Pages pages, nb::handle out, nb::handle lse,
                     CallArgs& attention) {
  PagedArgs args(attention);
  OptionReader option(options);
  option.flag("share_prefixes"_key, args.share_prefixes);
  read_pages(pages, option, args);
  attention = read_call(kPaged, inputs, option, out, lse);
  return args;
}

AppendArgs read_append(NewTokens new_tokens, nb::handle k_cache, nb::handle v_cache, Pages pages,
                       const nb::dict& options, nb::handle q_out) {
  AppendArgs args;
  args.k = new_tokens.tensor<"k">();
  args.v = new_tokens.tensor<"v">();
  args.q = new_tokens.tensor<"q">();
  args.cu_seqlens = new_tokens.tensor<"cu_seqlens">();
  args.positions = new_tokens.tensor<"positions">();
  args.rotary_cos = new_tokens.tensor<"rotary_cos">();
  args.rotary_sin = new_tokens.tensor<"rotary_sin">();
  args.slots = new_tokens.tensor<"slots">();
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
