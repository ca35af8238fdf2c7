#include "gpu/launch/mla.hpp"

#include "gpu/plan/paged_plan.hpp"

namespace onchip::cuda::mla {
namespace {

// The channels of K that are not V's.
View own_keys(const Paged& paged, const MlaConfig& config) {
  if (!config.v_in_k) return paged.attention.k;
  if (paged.format.rope_dim > 0) return paged.format.k_rope;
  View rope = paged.attention.k;
  if (rope.data != nullptr) rope.data = rope.as<u16>() + paged.attention.v_head_dim;
  return rope;
}

MlaParams params_of(const Paged& paged, const plan::MlaPlan& plan, const Queue& queue) {
  const Attention& problem = paged.attention;
  MlaParams params{
      .v_map = {},
      .k_map = {},
      .work = plan.work,
      .pages = paged.pages,
      .q = by_origin(problem.q, problem),
      .v = plan.config.v_in_k ? problem.k : problem.v,
      .k = own_keys(paged, plan.config),
      .scales = paged.format.k_blocks.scales,
      .indices = by_origin(problem.indices, problem),
      .score = plan::score_params(problem),
      .tree = {problem.tree_mask, problem.tree_tokens},
      .partials = {problem.deterministic ? nullptr : in_workspace<MlaPartList>(queue, plan.lists_at),
                   in_workspace<PartSoftmax>(queue, plan.softmaxes_at), in_workspace<float>(queue, plan.sums_at)},
      .results = {by_origin(problem.out, problem), by_origin(problem.lse, problem), problem.sinks,
                  plan::has_aligned_rows(problem.out, problem.v_head_dim, 8)},
      .run_keys = plan.run_keys,
      .read_once = plan.read_once,
      .follows_forward = false,
      .prefetched_blocks = plan.prefetched_blocks,
      .paced = plan.paced};
  if (plan.config.source.gathered()) return params;
  params.v_map = page_map(paged, params.v, problem.v_head_dim, plan.run_keys);
  if (plan.config.k_dim() > 0) params.k_map = page_map(paged, params.k, plan.config.k_dim(), plan.run_keys);
  return params;
}

size_t workspace_for(const Paged& paged, const Sequences& sequences) {
  plan::Arena arena;
  plan::plan_mla(paged, sequences, machine_of(paged.attention), arena);
  return arena.size();
}

void plan_and_launch(const Paged& paged, const Sequences& sequences, const Allocate& allocate, void* stream) {
  const Machine machine = machine_of(paged.attention);
  plan::Arena arena;
  const plan::MlaPlan plan = plan::plan_mla(paged, sequences, machine, arena);
  const Queue queue{machine, stream, allocate(arena.size())};
  if (plan.blocks == 0) return;
  const DeviceScope scope(paged.attention.device);
  launch_plan(paged, plan, queue, false, [&] { return family(paged); });
}

}  // namespace

void launch_plan(const Paged& paged, const plan::MlaPlan& plan, const Queue& queue, bool follows_forward,
                 const std::function<KernelFamily()>& family) {
  const Attention& problem = paged.attention;
  MlaParams params = params_of(paged, plan, queue);
  params.follows_forward = follows_forward;
  launch(kernel_for(problem.device, plan.config, family), plan.blocks / plan.config.cluster, MlaConfig::kThreads,
         &params, queue.stream);
  if (plan.lists == 0) return;
  const MlaCombineParams combine{plan.work, params.partials, params.results, problem.v_head_dim};
  launch(kernel_for(problem.device, MlaCombineConfig{}, family), plan.lists * plan.work.worker_ctas.value(),
         plan.combine_threads, &combine, queue.stream);
}

size_t workspace_bytes(const Attention& problem) {
  return workspace_for(plan::as_one_page_each(problem), plan::sequences_of(problem));
}

size_t workspace_bytes(const Paged& problem) { return workspace_for(problem, plan::paged_sequences(problem)); }

void run(const Attention& problem, const Allocate& allocate, void* stream) {
  plan_and_launch(plan::as_one_page_each(problem), plan::sequences_of(problem), allocate, stream);
}

void run(const Paged& problem, const Allocate& allocate, void* stream) {
  plan_and_launch(problem, plan::paged_sequences(problem), allocate, stream);
}

KernelFamily family(const Attention& problem) { return family(plan::as_one_page_each(problem)); }

KernelFamily family(const Paged& problem) {
  KernelFamily members;
  for (const MlaConfig& config : plan::mla_configs(problem)) members.emplace_back(config);
  members.emplace_back(MlaCombineConfig{});
  return members;
}

}  // namespace onchip::cuda::mla
