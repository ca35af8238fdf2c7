#include "gpu/launch/mla.hpp"

#include "gpu/launch/arguments.hpp"
#include "gpu/plan/mla_plan.hpp"
#include "gpu/plan/paged_plan.hpp"

namespace onchip::cuda::mla {
namespace {

View rope_of(const Paged& paged) {
  if (paged.format.rope_dim > 0) return paged.format.k_rope;
  View rope = paged.attention.k;
  if (rope.data != nullptr) rope.data = rope.as<u16>() + paged.attention.v_head_dim;
  return rope;
}

MlaParams params_of(const Paged& paged, const plan::MlaPlan& plan, const Queue& queue) {
  const Attention& problem = paged.attention;
  MlaParams params{
      .latent_map = {},
      .rope_map = {},
      .work = plan.work,
      .pages = paged.pages,
      .q = by_origin(problem.q, problem),
      .latent = problem.k,
      .rope = rope_of(paged),
      .scales = paged.format.k_blocks.scales,
      .indices = by_origin(problem.indices, problem),
      .score = plan::score_params(problem),
      .partials = {problem.deterministic ? nullptr : in_workspace<MlaPartList>(queue, plan.lists_at),
                   in_workspace<PartSoftmax>(queue, plan.softmaxes_at), in_workspace<float>(queue, plan.sums_at)},
      .results = {by_origin(problem.out, problem), by_origin(problem.lse, problem), problem.sinks,
                  plan::has_aligned_rows(problem.out, problem.v_head_dim, 8)},
      .run_keys = plan.run_keys,
      .read_once = plan.read_once};
  if (plan.config.source.gathered()) return params;
  // A cache without pages is never read, but a map still needs an address.
  const auto map = [&](const View& cache, int dim) {
    return slab_map(paged.pages.count > 0 ? cache : problem.q, paged.pages.count,
                    {paged.pages.size.value(), problem.kv_heads, dim}, {plan.run_keys, 1});
  };
  params.latent_map = map(params.latent, problem.v_head_dim);
  if (problem.head_dim > problem.v_head_dim) params.rope_map = map(params.rope, kSlabColumns);
  return params;
}

void plan_and_launch(const Paged& paged, const Sequences& sequences, const Allocate& allocate, void* stream) {
  const Attention& problem = paged.attention;
  const Machine machine = machine_of(problem);
  const plan::MlaPlan plan = plan::plan_mla(paged, sequences, machine);
  const Queue queue{machine, stream, allocate(plan.workspace_bytes)};
  if (plan.blocks == 0) return;
  const DeviceScope scope(problem.device);
  const auto kernel = [&](const KernelConfig& config) {
    return kernel_for(problem.device, config, [&] { return family(paged); });
  };
  const MlaParams params = params_of(paged, plan, queue);
  launch(kernel(plan.config), plan.blocks, MlaConfig::kThreads, &params, stream);
  if (plan.lists == 0) return;
  const MlaCombineParams combine{plan.work, params.partials, params.results, problem.v_head_dim};
  launch(kernel(MlaCombineConfig{}), plan.lists * plan.work.worker_ctas.value(), 32 * MlaCombineParams::kWarps,
         &combine, stream);
}

}  // namespace

size_t workspace_bytes(const Attention& problem) {
  return plan::plan_mla(plan::as_one_page_each(problem), plan::sequences_of(problem), machine_of(problem))
      .workspace_bytes;
}

size_t workspace_bytes(const Paged& problem) {
  return plan::plan_mla(problem, plan::paged_sequences(problem), machine_of(problem.attention)).workspace_bytes;
}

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
