#include "api/cache_operands.hpp"
#include "api/checks.hpp"
#include "api/struct_size.hpp"

namespace onchip::api {
namespace {

Types type_of_k(const Append& problem) { return {1U << problem.k.dtype, ", the dtype of k"}; }

void add_rotation(const onchip_append_args& args, const Rows& k, Operands& operands, Append& problem) {
  if (!check_pair("rotary_cos", args.rotary_cos, "rotary_sin", args.rotary_sin)) {
    if (is_given(args.positions)) refuse({"positions is given without rotary_cos and rotary_sin, which it indexes"});
    if (args.rotary_offset != 0) refuse({"rotary_offset is given without rotary_cos and rotary_sin"});
    return;
  }
  check_rank({"rotary_cos"}, args.rotary_cos, 2, "[positions, pairs]");
  problem.rotary_positions = check_side({"rotary_cos"}, args.rotary_cos, 0, "number of positions", 1);
  problem.rotary_pairs = check_side({"rotary_cos"}, args.rotary_cos, 1, "number of channel pairs", 1, k.dim / 2);
  within("rotary_offset", args.rotary_offset, int64_t{0}, int64_t{k.dim} - 2 * problem.rotary_pairs);
  problem.rotary_offset = static_cast<int>(args.rotary_offset);
  problem.interleaved = args.rotary_interleaved != 0;
  const Shape shape{2, {problem.rotary_positions, problem.rotary_pairs}, {kToken, kDim}, "the shape of rotary_cos"};
  problem.cos = operands.add({"rotary_cos"}, args.rotary_cos, {type_of_k(problem).bits | kOnlyFloat32.bits}, shape);
  problem.sin =
      operands.add({"rotary_sin"}, args.rotary_sin, {1U << problem.cos.dtype, ", the dtype of rotary_cos"}, shape);

  problem.positions =
      operands.add_optional({"positions"}, args.positions, kOnlyInt32, k.token_shape("one position a new token"));
  if (problem.slots.present() && !problem.positions.present()) {
    refuse({"rotary_cos is given with slots and without positions; a slot does not tell a token's position"});
  }
}

void add_slots(const onchip_append_args& args, const Rows& k, const Rows& cache, Operands& operands, Append& problem) {
  if (is_given(args.page_table) || is_given(args.kv_lens) || is_given(args.cu_seqlens)) {
    refuse({"slots is given with page_table, kv_lens or cu_seqlens; it takes the place of all three"});
  }
  problem.slots =
      operands.add({"slots"}, args.slots, {kOnlyInt32.bits | kOnlyInt64.bits}, k.token_shape("one slot a new token"));
  problem.cache.pages.count = cache.batch;
  problem.cache.pages.size = Divisor(cache.tokens);
}

void add_new_queries(const onchip_append_args& args, const Rows& k, Operands& operands, Append& problem) {
  if (!check_pair("q", args.q, "q_out", args.q_out)) return;
  problem.heads = check_rows({"q"}, args.q, k.packed, "cu_seqlens").heads;
  const Rows q{k.packed, k.batch, k.tokens, problem.heads, k.dim};
  const bool in_place = same_elements(args.q, args.q_out) && args.q.device == args.q_out.device;
  problem.q = operands.add({"q"}, args.q, type_of_k(problem), q.shape("only its number of heads may differ from k"),
                           in_place ? Access::kWrite : Access::kRead);
  problem.q_out =
      in_place ? problem.q
               : operands.add({"q_out"}, args.q_out, type_of_k(problem), q.shape("the shape of q"), Access::kWrite);
}

// A lane of the kernel holds 8 channels, and a warp 256. Channels that depend on each other must lie in one warp.
void check_gpu_append(const Append& problem, const Operands& operands) {
  constexpr int kLane = 8, kWarp = 256;
  const Cache& cache = problem.cache;
  const int first = problem.rotary_offset, last = first + max(2 * problem.rotary_pairs - 1, 0);
  operands.check_cpu_only(first % kLane != 0, "a rotary_offset that is no multiple of 8");
  operands.check_cpu_only(first / kWarp != last / kWarp, "rotated channels on both sides of a multiple of 256");
  operands.check_cpu_only(cache.scales.dynamic && max(problem.head_dim, problem.v_head_dim) > kWarp,
                          "dynamic scales of more than 256 channels");
  for (const int channels : {cache.format.k_blocks.channels, cache.format.v_blocks.channels}) {
    operands.check_cpu_only(channels > 0 && (channels < kLane || channels > kWarp),
                            "block scales of fewer than 8 or more than 256 channels");
  }
  operands.check_cpu_only(cache.format.rope_dim > 0 && cache.format.k_rope.dtype != problem.k.dtype,
                          "a k_rope_cache that lacks the dtype of k");
}

}  // namespace

Append check(const onchip_append_args* given) {
  const Arguments args("args", given, "onchip_append_args_init");
  const bool packed = is_given(args->cu_seqlens) || (is_given(args->slots) && args->k.rank == 3);
  const bool has_v = check_pair("v", args->v, "v_cache", args->v_cache);
  const Rows k = check_rows({"k"}, args->k, packed, "cu_seqlens");
  const Rows v{packed, k.batch, k.tokens, k.heads, has_v ? check_rows({"v"}, args->v, packed, "cu_seqlens").dim : 0};
  Operands operands(Purpose::kRun, {"k"}, args->k.device);
  Append problem;
  problem.device = operands.device();
  problem.packed = packed;
  problem.batch = is_given(args->cu_seqlens) ? check_sequence_count({"cu_seqlens"}, args->cu_seqlens) : k.batch;
  problem.tokens = k.tokens;
  problem.kv_heads = k.heads;
  problem.head_dim = k.dim;
  problem.v_head_dim = v.dim;
  problem.k = operands.add({"k"}, args->k, kAnyFloat, k.shape(""));
  problem.v = operands.add_optional({"v"}, args->v, type_of_k(problem), v.shape("only its head dim may differ from k"));
  problem.cu_seqlens =
      operands.add_optional({"cu_seqlens"}, args->cu_seqlens, kOnlyInt32, offsets_shape(problem.batch));

  const Rows pages = check_cache_rows({"k_cache"}, args->k_cache);
  const auto in_pages = [&](int dim) { return Rows{false, pages.batch, pages.tokens, k.heads, dim}; };
  const CacheTensors tensors{args->k_cache,      args->v_cache,  args->k_scale,         args->v_scale,
                             args->k_rope_cache, args->k_offset, args->unit_scales != 0};
  problem.cache =
      add_cache(tensors, in_pages(k.dim), in_pages(v.dim), problem.batch, problem.k.dtype, Access::kWrite, operands);
  if (!has_v) check_latent_cache(problem.cache, "v and v_cache are not given");
  if (is_given(args->slots)) {
    add_slots(*args, k, pages, operands, problem);
  } else {
    problem.cache.pages = add_pages(args->page_table, args->kv_lens, pages, problem.batch, operands);
  }

  add_rotation(*args, k, operands, problem);
  add_new_queries(*args, k, operands, problem);
  operands.check_overlaps();
  operands.check_gpu_type({"k"}, args->k);
  check_gpu_append(problem, operands);
  check_gpu_cache(tensors, operands);
  operands.check_readable({"k"}, args->k);
  if (has_v) operands.check_readable({"v"}, args->v);
  if (problem.q.present()) {
    operands.check_readable({"q"}, args->q);
    operands.check_readable({"q_out"}, args->q_out);
  }
  return problem;
}

}  // namespace onchip::api
