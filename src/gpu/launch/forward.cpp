// Launches the forward pass.
#include "gpu/launch/forward.hpp"

#include "gpu/launch/mla.hpp"
#include "gpu/launch/quantize.hpp"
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

// TMA reads each pair of 8-bit numbers as one 16-bit element.
View as_pairs(const View& view) {
  return {view.data, kFloat16, view.batch_stride / 2, view.token_stride / 2, view.head_stride / 2, 1};
}

void read_eight_bits(ForwardParams& params, const Attention& problem, const plan::ForwardLaunch& part,
                     const Quantize& operands) {
  const QuantizedLayout layout = plan::quantized_layout(problem);
  params.quantized = quantized_inputs(operands, layout, part.first_query);
  params.promotion_blocks = params.work.block_keys.ceil(kPromotionKeys);
  if (problem.descaled()) {
    Attention pairs = part.problem;
    pairs.q = as_pairs(pairs.q);
    params.q = query_map(pairs.q, problem.head_dim / 2, pairs, params.work);
    params.k = key_map(as_pairs(problem.k), problem.head_dim / 2, pairs, kQuantizedBlockKeys);
    params.descales = {problem.q_descale, problem.k_descale, problem.v_descale};
    return;
  }
  const int pairs = layout.depth / 2;
  params.q =
      query_map(params.quantized.q, operands.q_out == nullptr ? problem.head_dim : pairs, part.problem, params.work);
  const Extent block{kQuantizedBlockRows, 1, pairs};
  const int blocks = plan::checked_tracks(layout.slots * layout.kv_heads).value();
  params.k = slab_map(dense_view(operands.k_out, kFloat16, block), blocks, block, {kQuantizedBlockRows, 1});
}

// Launches the quantiser, unless the call was given its results.
Quantize quantized_operands(const Attention& problem, const plan::ForwardCall& call, const Queue& queue) {
  const auto splits = [](const plan::ForwardLaunch& part) { return part.plan.work.splits.value() > 1; };
  const bool shifts = plan::shifts_rows(problem, splits(call.body) || (call.tail && splits(*call.tail)));
  if (!problem.quantizes && !problem.descaled())
    return {problem, problem.q.data, problem.k.data, problem.v.data, shifts};
  const Quantize operands{problem, nullptr, in_workspace<char>(queue, call.keys_at),
                          in_workspace<char>(queue, call.values_at), shifts};
  quantize_keys_and_values(operands, queue.machine, queue.stream);
  return operands;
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

void run_sm80(const Kernel& kernel, const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue,
              const std::optional<Quantize>& operands) {
  sm80::ForwardParams params = sm80_params(problem, plan);
  if (operands) params.quantized = quantized_inputs(*operands, plan::quantized_layout(problem, true), 0);
  params.k.numbers = by_origin(problem.k, problem);
  params.v.numbers = by_origin(problem.v, problem);
  launch_forward(kernel, params, problem, plan, queue);
}

}  // namespace

KernelFamily forward_family(const Attention& problem, const Arch& arch, KeySource source) {
  if (!source.paged() && plan::has_mla_kernel(problem, arch)) return mla::family(problem);
  const plan::ForwardFamily tiles(problem, arch, source);
  KernelFamily family = problem.quantizes || problem.descaled() ? quantize_family(problem, arch) : KernelFamily{};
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
  std::optional<Quantize> operands;
  if (problem.eight_bits()) operands = quantized_operands(problem, call, queue);
  if (!call.body.plan.kernel.is_hopper()) return run_sm80(kernel, problem, call.body.plan, queue, operands);
  const auto run = [&](const plan::ForwardLaunch& part, const Kernel& its_kernel) {
    ForwardParams params = hopper_params(part.problem, part.plan, queue);
    operands ? read_eight_bits(params, problem, part, *operands) : read_tensors(params, part.problem);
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
