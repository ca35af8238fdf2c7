// Launches the forward pass.
#include "gpu/launch/forward.hpp"

#include "gpu/launch/mla.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_call.hpp"
#include "gpu/plan/mla_plan.hpp"

namespace onchip::cuda {
namespace {

// FP8 tensor cores truncate as they add, so their accumulator is promoted to float32 after this many keys. More would
// be a little faster, but up to here the truncation stays under E4M3's own rounding.
constexpr int kPromotionKeys = 2048;

void read_tensors(ForwardParams& params, const Attention& problem) {
  params.q = query_map(problem.q, problem.head_dim, problem, params.work);
  params.k = key_map(problem.k, problem.head_dim, problem, params.work.block_keys.value());
  params.v = key_map(problem.v, problem.v_head_dim, problem, params.work.block_keys.value());
}

void read_quantized(ForwardParams& params, const Attention& problem, const plan::ForwardLaunch& part,
                    const std::array<void*, 3>& operands) {
  const QuantizedLayout layout = plan::quantized_layout(problem);
  const auto& [q, k, v] = operands;
  const auto at = [](void* operand, i64 bytes) { return static_cast<char*>(operand) + bytes; };
  // TMA reads each pair of E4M3 numbers as one 16-bit element.
  const int pairs = layout.depth / 2;
  const View queries = dense_view(q, kFloat16, {problem.q_tokens, problem.heads, pairs});
  params.q = query_map(plan::from_token(queries, part.first_query), pairs, part.problem, params.work);
  const Extent block{kQuantizedBlockRows, 1, pairs};
  const int blocks = plan::checked_tracks(layout.slots * layout.kv_heads).value();
  params.k = slab_map(dense_view(k, kFloat16, block), blocks, block, {kQuantizedBlockRows, 1});
  const bool centred = problem.visibility.hides_nothing();
  static_assert(sizeof(QueryScale) == element_bytes(ONCHIP_INT64));
  const View q_scales = dense_view(at(q, layout.q_scales_at()), ONCHIP_INT64, {problem.q_tokens, problem.heads, 1});
  const auto* v_centres = reinterpret_cast<const float*>(at(v, layout.v_centres_at()));
  params.quantized = {.q_scales = by_origin(plan::from_token(q_scales, part.first_query), problem),
                      .key_blocks = reinterpret_cast<const KeyBlock*>(at(k, layout.key_blocks_at())),
                      .values = at(v, layout.values_at(centred)),
                      .value_blocks = reinterpret_cast<const ValueBlock*>(at(v, layout.value_blocks_at(centred))),
                      .v_centres = centred && layout.sequences > 0 ? v_centres : nullptr,
                      .kv_heads = layout.kv_heads,
                      .slots = static_cast<u32>(layout.slots),
                      .promotion_blocks = params.work.block_keys.ceil(kPromotionKeys)};
}

template <typename Params>
Params common_params(const Attention& problem, const plan::ForwardPlan& plan) {
  Params params;
  params.work = plan.work;
  params.out = by_origin(problem.out, problem);
  params.lse = by_origin(problem.lse, problem);
  params.sinks = problem.sinks;
  params.score = plan::score_params(problem);
  params.dropout = plan::dropout_params(problem);
  params.tree = {problem.tree_mask, problem.tree_tokens};
  return params;
}

void run_sm80(const Kernel& kernel, const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue) {
  sm80::ForwardParams params = sm80_params(problem, plan);
  params.k.numbers = by_origin(problem.k, problem);
  params.v.numbers = by_origin(problem.v, problem);
  launch_forward(kernel, params, problem, plan, queue);
}

}  // namespace

KernelFamily forward_family(const Attention& problem, const Arch& arch, KeySource source) {
  if (!source.paged() && plan::has_mla_kernel(problem, arch)) return mla::family(problem);
  const plan::ForwardFamily tiles(problem, arch, source);
  KernelFamily family = problem.quantizes ? quantize_family(problem) : KernelFamily{};
  for (const plan::ForwardChoice& choice : tiles.members()) family.push_back(config_of(choice.kernel));
  family.emplace_back(split_combiner(tiles.members().front().kernel));
  Masks::extend(family, problem, Masks::Pass::kForward);
  return family;
}

ForwardParams hopper_params(const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue) {
  auto params = common_params<ForwardParams>(problem, plan);
  params.tickets = new_tickets(queue, plan.counter_at);
  return params;
}

sm80::ForwardParams sm80_params(const Attention& problem, const plan::ForwardPlan& plan) {
  auto params = common_params<sm80::ForwardParams>(problem, plan);
  params.q = by_origin(problem.q, problem);
  params.lists = {by_origin(problem.indices, problem), problem.top_k};
  return params;
}

CombineParams split_parts(const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue) {
  const auto dense = [&](size_t at, int dim) {
    return dense_floats(queue, at, {problem.q_tokens, problem.heads, dim});
  };
  CombineParams combine;
  combine.parts = plan.work.splits.value();
  combine.tokens = problem.q_tokens;
  combine.heads = problem.heads;
  combine.dim = problem.v_head_dim;
  combine.rows = plan::query_rows(problem);
  combine.result = {problem.out, problem.lse};
  combine.views[0] = {dense(plan.outs_at, problem.v_head_dim), dense(plan.lses_at, 1)};
  combine.out_part_stride = combine.rows * problem.v_head_dim;
  combine.lse_part_stride = combine.rows;
  if (plan::score_kind(problem).natural())
    combine.lse_rests = static_cast<i64>((plan.lse_rests_at - plan.lses_at) / sizeof(float));
  return combine;
}

TensorMap query_map(const View& view, int dim, const Attention& problem, const ForwardWork& work) {
  return slab_map(view, problem, {problem.q_tokens, problem.heads, dim}, {work.tile_tokens(), work.gqa_heads});
}

size_t workspace_bytes(const Attention& problem) {
  const Machine machine = machine_of(problem);
  if (plan::has_mla_kernel(problem, *machine.arch)) return mla::workspace_bytes(problem);
  return plan::plan_forward_call(problem, machine).workspace_bytes;
}

void forward(const Attention& problem, const Allocate& allocate, void* stream) {
  const Machine machine = machine_of(problem);
  if (plan::has_mla_kernel(problem, *machine.arch)) return mla::run(problem, allocate, stream);
  const plan::ForwardCall call = plan::plan_forward_call(problem, machine);
  const Queue queue{machine, stream, allocate(call.workspace_bytes)};
  if (call.body.plan.blocks == 0) return;
  const DeviceScope scope(problem.device);
  const auto kernel_of = [&](const plan::ForwardLaunch& part) {
    return kernel_for(problem.device, config_of(part.plan.kernel),
                      [&] { return forward_family(problem, *machine.arch); });
  };
  const Kernel kernel = kernel_of(call.body);  // first, so that the quantiser is compiled beside it
  if (!call.body.plan.kernel.is_hopper()) return run_sm80(kernel, problem, call.body.plan, queue);
  std::array<void*, 3> operands{problem.q.data, problem.k.data, problem.v.data};
  if (problem.quantizes) {
    for (size_t i = 0; i < operands.size(); ++i) operands[i] = in_workspace<char>(queue, call.quantized_at[i]);
    quantize({problem, operands[0], operands[1], operands[2]}, queue.stream);
  }
  const auto run = [&](const plan::ForwardLaunch& part, const Kernel& its_kernel) {
    ForwardParams params = hopper_params(part.problem, part.plan, queue);
    problem.eight_bits() ? read_quantized(params, problem, part, operands) : read_tensors(params, part.problem);
    launch_forward(its_kernel, params, part.problem, part.plan, queue);
  };
  run(call.body, kernel);
  if (call.tail) run(*call.tail, kernel_of(*call.tail));
}

void precompile(const Attention& problem, const Arch& arch) {
  KernelFamily family = forward_family(problem, arch);
  family.insert(family.end(), {CombineConfig{false, 1}, CombineConfig{false, 4}});  // for onchip_merge
  precompile_family(family, arch);
}

}  // namespace onchip::cuda
