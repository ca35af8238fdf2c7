// Launches the forward pass.
#include "cuda/arguments.hpp"
#include "cuda/backend.hpp"
#include "cuda/merge.hpp"
#include "plan/common.hpp"
#include "plan/forward_plan.hpp"
#include "plan/forward_tiles.hpp"
#include "sm90/forward_params.h"

namespace onchip::cuda {
namespace {

Specialised split_merger(const ForwardConfig& config) { return merge_kernel(true, config.aligned_out ? 4 : 1); }

KernelFamily family_of(const Attention& problem) {
  const plan::ForwardFamily tiles(problem);
  KernelFamily family;
  for (const plan::ForwardChoice& choice : tiles.members()) family.emplace_back(choice.config);
  family.emplace_back(split_merger(tiles.members().front().config));
  return family;
}

ForwardParams params_of(const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue) {
  const ForwardWork& work = plan.work;
  ForwardParams params;
  params.q = slab_map(problem.q, problem, {problem.q_tokens, problem.heads, problem.head_dim},
                      {work.tile_tokens(), work.packed_heads});
  // Without keys every block lies out of bounds, but a map still needs an address.
  const auto key_map = [&](const View& view, int dim) {
    return slab_map(problem.kv_tokens > 0 ? view : problem.q, problem, {problem.kv_tokens, problem.kv_heads, dim},
                    {work.block_keys.value(), 1});
  };
  params.k = key_map(problem.k, problem.head_dim);
  params.v = key_map(problem.v, problem.v_head_dim);
  params.work = work;
  params.tickets = new_tickets(queue, plan.counter_at);
  params.out = by_origin(problem.out, problem);
  params.lse = by_origin(problem.lse, problem);
  params.sinks = problem.sinks;
  params.score = plan::score_params(problem);
  params.dropout = plan::dropout_params(problem);
  return params;
}

// Sends each split's result to the workspace, and returns what joins them.
MergeParams divert_to_splits(ForwardParams& params, const Attention& problem, const plan::ForwardPlan& plan,
                             const Queue& queue) {
  const auto dense = [&](size_t at, int dim) {
    return dense_floats(queue, at, {problem.q_tokens, problem.heads, dim});
  };
  MergeParams merge;
  merge.parts = plan.work.splits.value();
  merge.tokens = problem.q_tokens;
  merge.heads = problem.heads;
  merge.dim = problem.v_head_dim;
  merge.rows = plan::query_rows(problem);
  merge.result = {problem.out, problem.lse};
  merge.views[0] = {dense(plan.outs_at, problem.v_head_dim), dense(plan.lses_at, 1)};
  params.out = by_origin(merge.views[0].out, problem);
  params.lse = by_origin(merge.views[0].lse, problem);
  params.out_split_stride = merge.out_part_stride = merge.rows * problem.v_head_dim;
  params.lse_split_stride = merge.lse_part_stride = merge.rows;
  return merge;
}

}  // namespace

size_t workspace_bytes(const Attention& problem) {
  return plan::plan_forward(problem, machine_of(problem)).workspace_bytes;
}

void forward(const Attention& problem, const Queue& queue) {
  const plan::ForwardPlan plan = plan::plan_forward(problem, machine_of(problem));
  if (plan.blocks == 0) return;
  const DeviceScope scope(problem.device);
  const Kernel kernel = kernel_for(problem.device, plan.config, [&] { return family_of(problem); });
  ForwardParams params = params_of(problem, plan, queue);
  const auto run = [&] { launch(kernel, plan.blocks, plan.config.tiling.threads(), &params, queue.stream); };
  if (plan.work.splits.value() == 1) return run();
  const MergeParams merge = divert_to_splits(params, problem, plan, queue);
  run();
  launch_merge(problem.device, split_merger(plan.config), merge, queue.stream);
}

void precompile(const Attention& problem) {
  KernelFamily family = family_of(problem);
  for (const KernelConfig& config : merge_family()) family.push_back(config);
  precompile_family(family);
}

}  // namespace onchip::cuda
