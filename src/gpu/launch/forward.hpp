// The steps of a forward launch, which other calls share.
#pragma once

#include "gpu/launch/arguments.hpp"
#include "gpu/launch/families.hpp"
#include "gpu/launch/masks.hpp"
#include "gpu/plan/forward_plan.hpp"
#include "sm90/forward/params.h"

namespace onchip::cuda {

inline KernelConfig config_of(const plan::ForwardKernel& kernel) {
  return std::visit([](const auto& config) { return KernelConfig(config); }, kernel.config);
}

inline CombineConfig split_combiner(const plan::ForwardKernel& kernel) { return {true, kernel.aligned_out ? 4 : 1}; }

// These leave out the masks and where K and V come from; the first also Q.
ForwardParams hopper_params(const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue);
sm80::ForwardParams sm80_params(const Attention& problem, const plan::ForwardPlan& plan);

TensorMap query_map(const View& view, int dim, const Attention& problem, const ForwardWork& work);

// The public merge uses this too. It needs a DeviceScope.
void launch_combine(int device, const CombineConfig& config, const CombineParams& params, void* stream);

// The argument of the kernel that combines the results of split-KV, which lie in the workspace.
CombineParams split_parts(const Attention& problem, const plan::ForwardPlan& plan, const Queue& queue);

// It first launches what any masks need. Under split-KV, it also launches the combine kernel, unless a later launch is
// to add more rows.
template <typename Params>
void launch_forward(const Kernel& kernel, Params& params, const Attention& problem, const plan::ForwardPlan& plan,
                    const Queue& queue, bool is_last = true) {
  const ForwardWork& work = plan.work;
  const Masks masks(problem, work.grid.sequences, plan.masks, queue);
  masks.stage();
  if constexpr (std::is_same_v<Params, ForwardParams>) {
    params.masks = masks.params({work.tile_tokens(), work.gqa_heads}, masks.list_blocks(work));
  } else {
    params.masks = masks.sm80_params(masks.list_blocks(work));
  }
  const auto run = [&] { launch(kernel, plan.blocks, plan.kernel.threads, params, masks.values(), queue.stream); };
  if (plan.work.splits.value() == 1) return run();
  const CombineParams combine = split_parts(problem, plan, queue);
  params.out = by_origin(combine.views[0].out, problem);
  params.lse = by_origin(combine.views[0].lse, problem);
  params.out_split_stride = combine.out_part_stride;
  params.lse_split_stride = combine.lse_part_stride;
  params.lse_rest_bytes = combine.lse_rests * i64{sizeof(float)};
  run();
  if (is_last) launch_combine(problem.device, split_combiner(plan.kernel), combine, queue.stream);
}

}  // namespace onchip::cuda
