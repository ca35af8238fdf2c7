// Launches the backward pass: preprocess, one or two passes over the keys, any gradient of a bias, and postprocess.
#include "core/error.hpp"
#include "gpu/launch/arguments.hpp"
#include "gpu/launch/families.hpp"
#include "gpu/launch/masks.hpp"
#include "gpu/plan/backward_plan.hpp"
#include "gpu/plan/common.hpp"
#include "portable/backward/params.h"
#include "sm90/backward/params.h"

namespace onchip::cuda {
namespace {

constexpr int kVectorWidth = 8;

PreprocessConfig preprocess_config(const Backward& problem) {
  const int dim = problem.forward.v_head_dim;
  const bool aligned = plan::has_aligned_rows(problem.forward.out, dim, kVectorWidth) &&
                       plan::has_aligned_rows(problem.d_out, dim, kVectorWidth);
  ScoreKind score = plan::score_kind(problem.forward);
  score.dropout = score.mask = false;  // one kernel serves with and without them
  return {problem.forward.q.dtype, aligned ? kVectorWidth : 1, score};
}

int postprocess_width(const BackwardConfig& main) { return main.aligned_out ? kVectorWidth : 1; }

PostprocessConfig postprocess_config(const BackwardConfig& main, int width, bool corrects) {
  return {width, main.tiling.rows, main.slabs(), corrects};
}

int blocks_for(i64 items, int per_block) {
  const i64 blocks = ceil_div<i64>(items, per_block);
  if (blocks >= 1 << 29) throw Failure(ONCHIP_UNSUPPORTED, "the gradients have too many rows for one call on the GPU");
  return static_cast<int>(blocks);
}

RowOrder row_order(const Attention& problem, int tokens_per_group, int heads, int band) {
  const int groups = ceil_div(problem.q_tokens, tokens_per_group);
  const int size = blocks_for(i64{problem.tensor_batch()} * groups * heads, 1);
  if (size == 0) return {};
  return {Divisor(band), Divisor(groups), Divisor(heads / band), size};
}

class Launcher {
 public:
  Launcher(const Backward& problem, const plan::BackwardPlan& plan, const Queue& queue)
      : problem_(problem), forward_(problem.forward), plan_(plan), queue_(queue), masks_(forward_, plan.masks, queue) {}

  void run() const {
    // These can still refuse the call, so they come before any launch.
    const PostprocessParams postprocess = postprocess_params();
    const PostprocessParams bias_postprocess = bias_postprocess_params();
    const PreprocessParams preprocess = preprocess_params();
    if (plan_.blocks > 0) masks_.stage();
    launch_preprocess(preprocess);
    const auto& [main, values] = plan_.passes;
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
    if (plan_.bias_work.tiles > 0) launch_bias_gradient();
    launch_postprocess(bias_postprocess, postprocess_config(main, 1, main.sums_rows()));
  }

 private:
  [[nodiscard]] Kernel kernel(const KernelConfig& config) const {
    return kernel_for(forward_.device, config, [&] { return backward_family(problem_, *queue_.machine.arch); });
  }

  [[nodiscard]] int splits() const { return plan_.work.splits.value(); }

  [[nodiscard]] Divisor group_heads() const { return Divisor(max(forward_.heads / max(forward_.kv_heads, 1), 1)); }

  // [batch, head, token], so that a block's rows lie together.
  [[nodiscard]] View delta() const {
    const i64 tokens = forward_.q_tokens;
    return {in_workspace<float>(queue_, plan_.delta_at), kFloat32, tokens * forward_.heads, 1, tokens, 0};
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

  [[nodiscard]] KeyCentres centres() const {
    if (!plan_.centres_keys) return {};
    return {in_workspace<u16>(queue_, plan_.centres_at), in_workspace<u32>(queue_, plan_.centre_flags_at),
            forward_.k.dtype, forward_.kv_heads, plan_.passes.main.slabs() * kSlabColumns};
  }

  [[nodiscard]] PreprocessParams::Centres centres_job() const {
    if (!plan_.centres_keys) return {};
    const int warps_in_head = centres().width / KeyCentres::kGroupChannels;
    return {centres(), Divisor(forward_.kv_heads), Divisor(warps_in_head),
            blocks_for(i64{forward_.batch} * forward_.kv_heads * warps_in_head, 1)};
  }

  [[nodiscard]] RowSoftmax* softmaxes() const { return in_workspace<RowSoftmax>(queue_, plan_.softmaxes_at); }

  [[nodiscard]] RowSoftmaxParams softmax_params() const {
    if (plan_.blocks == 0 || forward_.q_tokens == 0) return {};
    const int warps_in_head = ceil_div(forward_.q_tokens, 32);
    const int warps = blocks_for(i64{forward_.tensor_batch()} * forward_.heads * warps_in_head, 1);
    return {.q = by_origin(forward_.q, forward_),
            .k = by_origin(forward_.k, forward_),
            .lse = forward_.lse,
            .d_out = problem_.d_out,
            .d_lse = problem_.d_lse,
            .sinks = forward_.sinks,
            .bias = forward_.bias,
            .mask = masks_.mask(),
            .sequences = plan::sequences_of(forward_),
            .visibility = forward_.visibility,
            .score = plan::score_params(forward_),
            .group_heads = group_heads(),
            .heads = Divisor(forward_.heads),
            .warps_in_head = Divisor(warps_in_head),
            .head_dim = forward_.head_dim,
            .v_dim = forward_.v_head_dim,
            .result = softmaxes(),
            .warps = warps};
  }

  [[nodiscard]] PreprocessParams preprocess_params() const {
    const RowOrder order =
        row_order(forward_, PreprocessParams::kTokensPerGroup, forward_.heads, plan::band_heads(forward_));
    return {.out = forward_.out,
            .d_out = problem_.d_out,
            .d_lse = problem_.d_lse,
            .delta = delta(),
            .order = order,
            .staying = plan_.overlap.spare_sms,
            .lead = static_cast<int>(plan_.overlap.lead * order.size),
            .tokens = forward_.q_tokens,
            .dim = forward_.v_head_dim,
            .counters = in_workspace<u32>(queue_, 0),
            .counter_count = static_cast<i64>(plan_.delta_at / sizeof(u32)),
            .softmax = softmax_params(),
            .centres = centres_job()};
  }

  void launch_preprocess(PreprocessParams params) const {
    const PreprocessConfig config = preprocess_config(problem_);
    const Kernel preprocess = kernel(config);
    const int sms = queue_.machine.sms;
    const int most_warps = config.most_threads() / 32;
    const int warps = max(max(ceil_div(params.order.size, PreprocessParams::kGroupsPerWarp), params.softmax.warps), 1);
    const int ctas = min(max(warps, params.centres.warps), sms);
    const int centre_warps = min(ceil_div(params.centres.warps, ctas), most_warps / 2);
    PreprocessParams first = params;
    first.row_warps = min(ceil_div(warps, ctas), most_warps - centre_warps);
    if (params.staying > 0) {
      first.staying = first.lead = 0;
      first.pending_count = plan::query_rows(forward_);
    }
    launch(preprocess, ctas, 32 * (first.row_warps + centre_warps), &first, queue_.stream);
    if (params.staying == 0) return;
    params.counter_count = params.softmax.warps = 0;
    params.staying_stride = Divisor((sms / params.staying - 1) | 1);
    params.row_warps = most_warps;
    launch(preprocess, sms, config.most_threads(), &params, queue_.stream);
  }

  // Where a pass writes dK or dV.
  [[nodiscard]] View key_gradient(const View& result, size_t parts_at, int dim) const {
    if (splits() == 1 || !result.present()) return by_origin(result, forward_);
    return by_origin(dense_floats(queue_, parts_at, {forward_.kv_tokens, forward_.kv_heads, dim}), forward_);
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
                                .centres = centres(),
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
    launch(kernel(config), plan_.blocks, config.threads(), &params, queue_.stream);
  }

  void launch_bias_gradient() const {
    const BiasGradientWork& work = plan_.bias_work;
    const MaskLayout sides = plan::own_sides(problem_.d_bias, forward_);
    const bool whole = work.parts() == 1;
    const View result =
        whole ? problem_.d_bias : broadcast_view(in_workspace<float>(queue_, plan_.d_bias_parts_at), kFloat32, sides);
    const BiasGradientParams params{.q = row_map(forward_.q, forward_.head_dim, kBiasGradientRows),
                                    .k = key_map(forward_.k, forward_.head_dim, forward_, kBiasGradientKeys),
                                    .v = key_map(forward_.v, forward_.v_head_dim, forward_, kBiasGradientKeys),
                                    .d_out = row_map(problem_.d_out, forward_.v_head_dim, kBiasGradientRows),
                                    .masks = masks_.params({kBiasGradientRows, 1}),
                                    .work = work,
                                    .visibility = forward_.visibility,
                                    .group_heads = group_heads(),
                                    .slabs = ceil_div(forward_.head_dim, kSlabColumns),
                                    .v_slabs = ceil_div(forward_.v_head_dim, kSlabColumns),
                                    .delta = delta(),
                                    .result = result,
                                    .softmaxes = softmaxes(),
                                    .part_stride = sides.elements(),
                                    .aligned = plan::has_aligned_rows(result, sides.keys, kVectorWidth),
                                    .accumulate = problem_.accumulate && whole,
                                    .score = plan::score_params(forward_),
                                    .dropout = plan::dropout_params(forward_)};
    const int blocks = min(work.tiles, queue_.machine.sms);
    launch(kernel(bias_gradient_kernel(forward_)), blocks, kBiasGradientThreads, &params, queue_.stream);
  }

  void launch_postprocess(const PostprocessParams& job, const PostprocessConfig& config) const {
    const int blocks = job.sinks.ctas + job.queries.ctas + job.keys.ctas + job.values.ctas;
    if (blocks == 0) return;
    launch(kernel(config), blocks, PostprocessParams::kThreads, &job, queue_.stream);
  }

  // The bias's gradient gets a launch of its own, because its rows can have any length. With no parts, it is zeros.
  [[nodiscard]] PostprocessParams bias_postprocess_params() const {
    PostprocessParams params;
    const int parts = plan_.bias_work.parts();
    if (!problem_.d_bias.present() || parts == 1) return params;
    const MaskLayout sides = plan::own_sides(problem_.d_bias, forward_);
    params.accumulate = problem_.accumulate;
    params.keys = {in_workspace<float>(queue_, plan_.d_bias_parts_at),
                   problem_.d_bias,
                   sides.elements(),
                   parts,
                   sides.queries,
                   sides.heads,
                   sides.keys,
                   blocks_for(sides.elements(), PostprocessParams::kThreads)};
    return params;
  }

  [[nodiscard]] PostprocessParams::Splits splits_job(const View& result, size_t parts_at, int dim) const {
    if (splits() == 1 || !result.present()) return {};
    const i64 elements = plan::key_rows(forward_) * dim;
    return {in_workspace<float>(queue_, parts_at),
            result,
            elements,
            splits(),
            forward_.kv_tokens,
            forward_.kv_heads,
            dim,
            blocks_for(elements, PostprocessParams::kThreads * postprocess_width(plan_.passes.main))};
  }

  [[nodiscard]] PostprocessParams::Queries queries_job() const {
    if (!problem_.d_q.present()) return {};
    const int heads = ceil_div(forward_.heads, PostprocessParams::kHeadsPerWarp);
    // More tokens share a warp's wait and keep more loads under way, but a small call needs all the warps it can get.
    const bool large = plan::query_rows(forward_) >= i64{1024} * queue_.machine.sms;
    const int tokens = large ? 4 : 2;
    const RowOrder order = row_order(forward_, tokens, heads, forward_.packed() ? heads : 1);
    return {.sums = query_sums(),
            .centres = centres(),
            .d_q = problem_.d_q,
            .d_lse = problem_.d_lse,
            .order = order,
            .group_heads = group_heads(),
            .splits = splits(),
            .tokens_per_warp = tokens,
            .scale = forward_.scale,
            .dim = forward_.head_dim,
            .ctas = ceil_div(order.size, PostprocessParams::kWarps)};
  }

  [[nodiscard]] PostprocessParams postprocess_params() const {
    return {.sequences = plan::sequences_of(forward_),
            .heads = forward_.heads,
            .accumulate = problem_.accumulate,
            .queries = queries_job(),
            .sinks = {forward_.sinks, problem_.d_sinks, forward_.lse, delta(),
                      problem_.d_sinks.present() ? forward_.heads : 0},
            .keys = splits_job(problem_.d_k, plan_.d_k_parts_at, forward_.head_dim),
            .values = splits_job(problem_.d_v, plan_.d_v_parts_at, forward_.v_head_dim)};
  }

  const Backward& problem_;
  const Attention& forward_;
  const plan::BackwardPlan& plan_;
  const Queue& queue_;
  const Masks masks_;
};

}  // namespace

KernelFamily backward_family(const Backward& problem, const Arch& arch) {
  const plan::BackwardPasses passes = plan::backward_passes(problem, arch);
  const BackwardConfig& main = passes.main;
  KernelFamily family{main, preprocess_config(problem),
                      postprocess_config(main, postprocess_width(main), main.sums_rows())};
  if (main.tiling.centred_copy) family.emplace_back(postprocess_config(main, postprocess_width(main), true));
  if (passes.values) family.emplace_back(*passes.values);
  Masks::extend(family, problem.forward, Masks::Pass::kBackward);
  if (problem.d_bias.present()) {
    family.emplace_back(bias_gradient_kernel(problem.forward));
    if (main.aligned_out) family.emplace_back(postprocess_config(main, 1, main.sums_rows()));
  }
  return family;
}

size_t workspace_bytes(const Backward& problem) {
  return plan::plan_backward(problem, machine_of(problem.forward)).workspace_bytes;
}

void backward(const Backward& problem, const Allocate& allocate, void* stream) {
  const Machine machine = machine_of(problem.forward);
  const plan::BackwardPlan plan = plan::plan_backward(problem, machine);
  const Queue queue{machine, stream, allocate(plan.workspace_bytes)};
  const DeviceScope scope(problem.forward.device);
  Launcher(problem, plan, queue).run();
}

void precompile(const Backward& problem, const Arch& arch) { precompile_family(backward_family(problem, arch), arch); }

}  // namespace onchip::cuda
