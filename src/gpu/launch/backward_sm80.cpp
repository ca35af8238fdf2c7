// Launches the backward pass on mma.sync: preprocess, the main kernel, the rounding of dQ, any postprocess, and the
// gradients of any bias and captured tensors.
#include "gpu/launch/backward_steps.hpp"

namespace onchip::cuda {
namespace {

// It gets no job on dQ, which is all that its other fields are for.
constexpr PostprocessConfig adder_of_parts(bool aligned) { return {aligned ? kVectorWidth : 1, 64, 1}; }

sm80::BiasGradientConfig sm80_bias_gradient(const Attention& problem) {
  return {problem.q.dtype, plan::score_kind(problem)};
}

class Sm80Launcher : BackwardSteps {
 public:
  Sm80Launcher(const Backward& problem, const plan::Sm80BackwardPlan& plan, const Queue& queue)
      : BackwardSteps(problem, plan, queue), plan_(plan) {}

  void run() const {
    const bool aligned = plan_.config.aligned_out;
    const PostprocessParams postprocess = postprocess_params(adder_of_parts(aligned).width);
    const PostprocessParams bias_postprocess = bias_postprocess_params();
    const PreprocessParams preprocess = preprocess_params();
    const sm80::RoundQueriesParams rounding = rounding_params(postprocess.sinks);
    const int rounding_ctas = problem_.d_q.present() ? blocks_for(rounding.row_count, rounding.cta_rows()) : 0;
    if (plan_.blocks > 0) masks_.stage();
    launch_preprocess(preprocess);
    if (plan_.blocks > 0 && (problem_.d_q.present() || problem_.d_k.present() || problem_.d_v.present())) launch_main();
    if (rounding_ctas > 0) {
      launch(kernel(sm80::RoundQueriesConfig{aligned}), rounding_ctas, sm80::RoundQueriesParams::kThreads, &rounding,
             queue_.stream);
    }
    launch_postprocess(postprocess, adder_of_parts(aligned));
    launch_learned_gradients(sm80_bias_gradient(forward_), sm80::BiasGradientConfig::kThreads,
                             [&] { return bias_gradient_operands(); });
    launch_postprocess(bias_postprocess, adder_of_parts(false));
  }

 private:
  // The rows of a block must be neighbours.
  [[nodiscard]] sm80::QuerySquares query_squares() const {
    auto* const data =
        in_workspace<float>(queue_, plan_.squares_at) + sm80::QuerySquares::margin_floats(plan_.config.depth());
    if (plan_.config.indexed) return {data, forward_.heads, 1};
    return {data, 1, i64{forward_.tensor_batch()} * forward_.q_tokens};
  }

  void launch_main() const {
    const bool indexed = plan_.config.indexed;
    const sm80::BackwardParams params{
        .work = plan_.work,
        .tickets = in_workspace<u32>(queue_, plan_.main_counter_at),
        .q = by_origin(forward_.q, forward_),
        .k = by_origin(forward_.k, forward_),
        .v = by_origin(forward_.v, forward_),
        .d_out = by_origin(problem_.d_out, forward_),
        .lists = {by_origin(forward_.indices, forward_), forward_.top_k},
        .d_q = query_squares(),
        .turns = plan_.turns_per_head > 0 ? in_workspace<u32>(queue_, plan_.turns_at) : nullptr,
        .turns_per_head = plan_.turns_per_head,
        .centres = centres(),
        .delta = by_origin(delta(), forward_),
        .softmaxes = softmaxes(),
        .d_k = key_gradient(problem_.d_k, plan_.d_k_parts_at, forward_.head_dim),
        .d_v = key_gradient(problem_.d_v, plan_.d_v_parts_at, forward_.v_head_dim),
        .d_k_split_stride = plan::key_rows(forward_) * forward_.head_dim,
        .d_v_split_stride = plan::key_rows(forward_) * forward_.v_head_dim,
        .accumulate = indexed || (problem_.accumulate && plan_.key_parts == 0),
        .scale = forward_.scale,
        .score = plan::score_params(forward_),
        .dropout = plan::dropout_params(forward_),
        .masks = masks_.sm80_params(masks_.list_blocks(plan_.work))};
    launch(kernel(plan_.config), plan_.blocks, sm80::BackwardConfig::kThreads, params, values_, queue_.stream);
  }

  [[nodiscard]] sm80::RoundQueriesParams rounding_params(const PostprocessParams::Sinks& rows) const {
    return {.sums = query_squares(),
            .d_q = problem_.d_q,
            .d_lse = problem_.d_lse,
            .rows = rows,
            .sequences = plan::sequences_of(forward_),
            .centres = centres(),
            .group_heads = group_heads(),
            .row_threads = Divisor(ceil_div(forward_.head_dim, sm80::RoundQueriesParams::kColumns)),
            .row_count = plan::query_rows(forward_),
            .heads = forward_.heads,
            .dim = forward_.head_dim,
            .scale = forward_.scale,
            .accumulate = problem_.accumulate};
  }

  [[nodiscard]] sm80::BiasGradientParams bias_gradient_operands() const {
    sm80::BiasGradientParams params;
    params.q = by_origin(forward_.q, forward_);
    params.k = by_origin(forward_.k, forward_);
    params.v = by_origin(forward_.v, forward_);
    params.d_out = by_origin(problem_.d_out, forward_);
    params.masks = masks_.sm80_params();
    params.head_dim = forward_.head_dim;
    params.v_dim = forward_.v_head_dim;
    return params;
  }

  const plan::Sm80BackwardPlan& plan_;
};

}  // namespace

KernelFamily sm80_backward_family(const Backward& problem, const Arch& arch) {
  const sm80::BackwardConfig main = plan::sm80_backward_config(problem, arch);
  KernelFamily family{main, preprocess_config(problem, arch), sm80::RoundQueriesConfig{main.aligned_out},
                      adder_of_parts(main.aligned_out)};
  Masks::extend(family, problem.forward, Masks::Pass::kBackward);
  if (problem.d_bias.present()) {
    family.emplace_back(sm80_bias_gradient(problem.forward));
    if (main.aligned_out) family.emplace_back(adder_of_parts(false));
  }
  extend_for_captured(family, problem, sm80_bias_gradient(problem.forward));
  return family;
}

void launch_sm80_backward(const Backward& problem, const plan::Sm80BackwardPlan& plan, const Queue& queue) {
  const DeviceScope scope(problem.forward.device);
  Sm80Launcher(problem, plan, queue).run();
}

}  // namespace onchip::cuda
