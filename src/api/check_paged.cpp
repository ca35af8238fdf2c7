#include "api/attention_operands.hpp"
#include "api/cache_operands.hpp"
#include "api/checks.hpp"
#include "api/struct_size.hpp"

namespace onchip::api {
namespace {

void add_tree_mask(const onchip_tensor& mask, Operands& operands, Attention& problem) {
  constexpr const char* kSides = "[sequences or 1, q_len, q_len], over the new tokens alone";
  check_rank({"mask"}, mask, 3, kSides);
  const int tokens = problem.packed() ? check_side({"mask"}, mask, 2, "number of new tokens", 0) : problem.q_tokens;
  const Shape shape{3, {mask.shape[0] == 1 ? 1 : problem.batch, tokens, tokens}, {kBatch, kToken, kDim}, kSides};
  problem.tree_mask = operands.add({"mask"}, mask, kOnlyBool, shape);
  problem.tree_tokens = tokens;
}

bool is_v_in_k(const Cache& cache, const Sizes& sizes) {
  const TokenFormat& format = cache.format;
  return sizes.v.dim <= sizes.k.dim - format.rope_dim && start_alike(cache.k, cache.v) &&
         start_alike(cache.scales.k, cache.scales.v) && start_alike(format.k_blocks.scales, format.v_blocks.scales) &&
         format.k_blocks.channels == format.v_blocks.channels;
}

void check_gpu_tokens(const Paged& problem, const Operands& operands) {
  const TokenFormat& format = problem.format;
  operands.check_cpu_only(format.rope_dim > 0 && format.k_rope.dtype != problem.attention.q.dtype,
                          "a k_rope_cache that lacks the dtype of q");
  for (const CacheBlockScales& blocks : {format.k_blocks, format.v_blocks}) {
    operands.check_cpu_only(blocks.channels > 0 && blocks.channels < 8, "block scales of fewer than 8 channels");
  }
}

}  // namespace

Paged check(const onchip_paged_args* given, Purpose purpose) {
  const Arguments args("args", given, "onchip_paged_args_init");
  const Arguments call("attention", args->attention, "onchip_attention_args_init");
  check_no_dropout_or_bias(*call, "paged attention");
  if (call->precision != ONCHIP_PRECISION_OF_INPUTS) {
    refuse({"precision is ", call->precision, "; paged attention has none, but its caches may be float8_e4m3 or int8"});
  }
  if (is_given(call->cu_seqlens_k)) refuse({"cu_seqlens_k is given; paged attention takes kv_lens in its place"});
  const Rows q = check_rows({"q"}, call->q, is_given(call->cu_seqlens_q), "cu_seqlens_q");
  const Rows k = check_cache_rows({"k_cache"}, call->k);
  const Rows v = check_cache_rows({"v_cache"}, call->v);
  check_groups(q, {"k_cache"}, k);
  const Sizes sizes{
      .q = q, .k = {false, k.batch, k.tokens, k.heads, q.dim}, .v = {false, k.batch, k.tokens, k.heads, v.dim}};

  Operands operands(purpose, {"q"}, call->q.device);
  Paged problem;
  Attention& attention = problem.attention;
  add_queries(Inputs(*call), sizes, kAnyFloat, operands, attention);

  const CacheTensors tensors{
      call->k, call->v, args->k_scale, args->v_scale, args->k_rope_cache, args->k_offset, args->unit_scales != 0};
  Cache cache = add_cache(tensors, sizes.k, sizes.v, attention.batch, call->q.dtype, Access::kRead, operands);
  cache.pages = add_pages(args->page_table, args->kv_lens, sizes.k, attention.batch, operands);
  attention.k = cache.k;
  attention.v = cache.v;
  attention.v_in_k = is_v_in_k(cache, sizes);
  if (attention.v_in_k && cache.k.data != nullptr && !is_empty(call->k)) {
    check_latent_cache(cache, "v_cache is a view of k_cache");
  }
  // Without addresses, any two caches start alike.
  if (cache.k.dtype == kInt8 || cache.format.k_offset.present()) attention.v_in_k = false;
  attention.kv_tokens = cache.pages.capacity;
  problem.pages = cache.pages;
  problem.scales = cache.scales;
  problem.format = cache.format;
  problem.share_prefixes = args->share_prefixes != 0;

  add_results_and_options(*call, sizes, Access::kWrite, operands, attention);
  if (is_given(call->mask)) add_tree_mask(call->mask, operands, attention);
  if (call->max_seqlen_k > 0) {  // a hint here for any batch, not only a packed one
    attention.max_kv_len = static_cast<int>(min<int64_t>(call->max_seqlen_k, attention.kv_tokens));
  }
  operands.check_overlaps();
  operands.check_gpu_type({"q"}, call->q);
  check_gpu_tokens(problem, operands);
  check_gpu_cache(tensors, operands);
  operands.check_readable({"q"}, call->q);
  return problem;
}

}  // namespace onchip::api
