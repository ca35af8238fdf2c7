// Launches the backward pass. On Hopper: preprocess, one or two passes over the keys, postprocess, and the gradients of
// any bias and captured tensors.
#include "gpu/launch/backward_steps.hpp"
#include "sm90/backward/params.h"

namespace onchip::cuda {
namespace {

int postprocess_width(const BackwardConfig& main) { return main.aligned_out ? kVectorWidth : 1; }

PostprocessConfig postprocess_config(const BackwardConfig& main, int width, bool corrects) {
  return {width, main.tiling.rows, main.slabs(), corrects, main.halves};
}

BiasGradientConfig bias_gradient_config(const Attention& problem) {
  return {problem.q.dtype, plan::score_kind(problem)};
}

class HopperLauncher : BackwardSteps {
 public:
  HopperLauncher(const Backward& problem, const plan::BackwardPlan& plan, const Queue& queue)
      : BackwardSteps(problem, plan, queue), plan_(plan) {}

  void run() const {
    const auto& [main, values] = plan_.passes;
    PostprocessParams postprocess = postprocess_params(postprocess_width(main));
    postprocess.queries = queries_job();
    const PostprocessParams bias_postprocess = bias_postprocess_params();
    const PreprocessParams preprocess = preprocess_params();
    if (plan_.blocks > 0) masks_.stage();
    launch_preprocess(preprocess);
    if (plan_.blocks > 0) {
      const bool values_first = values && problem_.d_v.present();
      const bool deltas_beside = plan_.overlap.spare_sms > 0;
      if (values_first) launch_pass(*values, plan_.values_counter_at, deltas_beside);
      if (problem_.d_q.present() || problem_.d_k.present() || (!values && problem_.d_v.present())) {
        launch_pass(main, plan_.main_counter_at, deltas_beside || (values_first && !main.score.mask));
      }
    }
    // With a centred copy of K, something is left to do only where dS should not add up to 0.
    const bool has_true_sums = problem_.d_lse.present() || forward_.sinks.present();
    const bool corrects = main.sums_rows() || (plan_.centres_keys && has_true_sums);
    launch_postprocess(postprocess, postprocess_config(main, postprocess_width(main), corrects));
    launch_learned_gradients(bias_gradient_config(forward_), kBiasGradientThreads,
                             [&] { return bias_gradient_operands(); });
    launch_postprocess(bias_postprocess, postprocess_config(main, 1, main.sums_rows()));
  }

 private:
  [[nodiscard]] int splits() const { return plan_.work.splits.value(); }

  [[nodiscard]] int halves() const { return plan_.passes.main.halves; }

  // Each half has a centre of its own.
  [[nodiscard]] KeyCentres centres_of_halves() const {
    KeyCentres own = centres();
    own.width /= halves();
    return own;
  }

  [[nodiscard]] bool sums_rows() const { return plan_.centres_keys && plan_.passes.main.sums_rows(); }

  [[nodiscard]] QuerySums query_sums() const {
    return {.pairs = in_workspace<char>(queue_, plan_.pairs_at),
            .turns = in_workspace<u32>(queue_, plan_.turns_at),
            .arrived = in_workspace<u32>(queue_, plan_.arrived_at),
            .row_sums = sums_rows() ? in_workspace<float>(queue_, plan_.row_sums_at) : nullptr,
            .kv_heads = forward_.kv_heads,
            .pairs_per_head = plan_.pairs_per_head,
            .turns_per_head = plan_.turns_per_head};
  }

  // Without queries no block is read, but a map still needs an address.
  [[nodiscard]] TensorMap row_map(const View& view, int dim, int rows) const {
    return slab_map(forward_.q_tokens > 0 ? view : forward_.k, forward_, {forward_.q_tokens, forward_.heads, dim},
                    {rows, 1});
  }

  void launch_pass(const BackwardConfig& config, size_t counter_at, bool runs_beside_previous) const {
    const BackwardWork work = plan_.work_of(config);
    const ScoreParams score = plan::score_params(forward_);
    const BackwardParams params{.q = row_map(forward_.q, forward_.head_dim, config.tiling.rows),
                                .k = key_map(forward_.k, forward_.head_dim, forward_, kBackwardKeys),
                                .v = key_map(forward_.v, forward_.v_head_dim, forward_, kBackwardKeys),
                                .d_out = row_map(problem_.d_out, forward_.v_head_dim, config.tiling.rows),
                                .work = work,
                                .tickets = {in_workspace<Tickets::Counter>(queue_, counter_at)},
                                .d_q = query_sums(),
                                .centres = centres_of_halves(),
                                .delta = by_origin(delta(), forward_),
                                .softmaxes = softmaxes(),
                                .d_k = key_gradient(problem_.d_k, plan_.d_k_parts_at, forward_.head_dim),
                                .d_v = key_gradient(problem_.d_v, plan_.d_v_parts_at, forward_.v_head_dim),
                                .d_k_split_stride = plan::key_rows(forward_) * forward_.head_dim,
                                .d_v_split_stride = plan::key_rows(forward_) * forward_.v_head_dim,
                                .runs_beside_previous = runs_beside_previous,
                                .accumulate = problem_.accumulate && splits() == 1,
                                .deterministic = forward_.deterministic,
                                .scale = forward_.scale,
                                .inverse_gain = 1 / score.gain,
                                .score = score,
                                .dropout = plan::dropout_params(forward_),
                                .masks = masks_.params({config.tiling.rows, 1}, masks_.list_blocks(work))};
    launch(kernel(config), plan_.blocks, config.threads(), params, values_, queue_.stream);
  }

  [[nodiscard]] BiasGradientParams bias_gradient_operands() const {
    BiasGradientParams params{};
    params.q = row_map(forward_.q, forward_.head_dim, kBiasGradientRows);
    params.k = key_map(forward_.k, forward_.head_dim, forward_, kBiasGradientKeys);
    params.v = key_map(forward_.v, forward_.v_head_dim, forward_, kBiasGradientKeys);
    params.d_out = row_map(problem_.d_out, forward_.v_head_dim, kBiasGradientRows);
    params.masks = masks_.params({kBiasGradientRows, 1});
    params.slabs = ceil_div(forward_.head_dim, kSlabColumns);
    params.v_slabs = ceil_div(forward_.v_head_dim, kSlabColumns);
    return params;
  }

  [[nodiscard]] PostprocessParams::Queries queries_job() const {
    if (!problem_.d_q.present()) return {};
    const int heads = ceil_div(forward_.heads, PostprocessParams::kHeadsPerWarp) * halves();
    // More tokens share a warp's wait and keep more loads under way, but a small call needs all the warps it can get.
    const bool large = plan::query_rows(forward_) >= i64{1024} * queue_.machine.sms;
    const int tokens = large ? 4 : 2;
    const RowOrder order = row_order(forward_, tokens, heads, forward_.packed() ? heads : 1);
    return {.sums = query_sums(),
            .centres = centres_of_halves(),
            .d_q = problem_.d_q,
            .d_lse = problem_.d_lse,
            .order = order,
            .group_heads = group_heads(),
            .splits = splits(),
            .tokens_per_warp = tokens,
            .scale = forward_.scale,
            .dim = forward_.head_dim / halves(),
            .ctas = ceil_div(order.size, PostprocessParams::kWarps)};
  }

  const plan::BackwardPlan& plan_;
};

}  // namespace

KernelFamily backward_family(const Backward& problem, const Arch& arch) {
  if (!plan::has_hopper_backward(problem.forward, arch)) return sm80_backward_family(problem, arch);
  const plan::BackwardPasses passes = plan::backward_passes(problem, arch);
  const BackwardConfig& main = passes.main;
  KernelFamily family{main, preprocess_config(problem, arch),
                      postprocess_config(main, postprocess_width(main), main.sums_rows())};
  if (main.tiling.centred_copy) family.emplace_back(postprocess_config(main, postprocess_width(main), true));
  if (passes.values) family.emplace_back(*passes.values);
  Masks::extend(family, problem.forward, Masks::Pass::kBackward);
  if (problem.d_bias.present()) {
    family.emplace_back(bias_gradient_config(problem.forward));
    if (main.aligned_out) family.emplace_back(postprocess_config(main, 1, main.sums_rows()));
  }
  extend_for_captured(family, problem, bias_gradient_config(problem.forward));
  return family;
}

size_t workspace_bytes(const Backward& problem) {
  const Machine machine = machine_of(problem.forward);
  return plan::has_hopper_backward(problem.forward, *machine.arch)
             ? plan::plan_backward(problem, machine).workspace_bytes
             : plan::plan_sm80_backward(problem, machine).workspace_bytes;
}

void backward(const Backward& problem, const Allocate& allocate, void* stream) {
  const Machine machine = machine_of(problem.forward);
  if (!plan::has_hopper_backward(problem.forward, *machine.arch)) {
    const plan::Sm80BackwardPlan plan = plan::plan_sm80_backward(problem, machine);
    return launch_sm80_backward(problem, plan, {machine, stream, allocate(plan.workspace_bytes)});
  }
  const plan::BackwardPlan plan = plan::plan_backward(problem, machine);
  const Queue queue{machine, stream, allocate(plan.workspace_bytes)};
  const DeviceScope scope(problem.forward.device);
  HopperLauncher(problem, plan, queue).run();
}

void precompile(const Backward& problem, const Arch& arch) { precompile_family(backward_family(problem, arch), arch); }

}  // namespace onchip::cuda
