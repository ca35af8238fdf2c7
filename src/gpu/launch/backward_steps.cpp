#include "gpu/launch/backward_steps.hpp"

#include <cmath>

#include "core/error.hpp"

namespace onchip::cuda {
namespace {

float lse_error(const Backward& problem) {
  const Attention& forward = problem.forward;
  if (problem.all_keys && !forward.sinks.present()) return INFINITY;
  // The forward pass may add up the channels of a wide head in another order.
  return max(forward.head_dim, forward.v_head_dim) > plan::kWidestUsualHead ? 0x1p-17F : 0x1p-21F;
}

}  // namespace

PreprocessConfig preprocess_config(const Backward& problem, const Arch& arch) {
  const int dim = problem.forward.v_head_dim;
  const bool aligned = plan::has_aligned_rows(problem.forward.out, dim, kVectorWidth) &&
                       plan::has_aligned_rows(problem.d_out, dim, kVectorWidth);
  ScoreKind score = plan::score_kind(problem.forward);
  score.dropout = score.mask = false;  // one kernel serves with and without them
  const int halves = arch.wgmma ? plan::halves_of(problem.forward) : 1;
  return {problem.forward.q.dtype, aligned ? kVectorWidth : 1, score, problem.forward.indices.present(), halves};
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

std::vector<function::TensorLoad> learned_loads(const Backward& problem) {
  if (problem.d_score_tensors.empty()) return {};
  std::vector<function::TensorLoad> loads = function::program_of(plan::functions_of(problem.forward)).loads;
  std::erase_if(loads, [&](const auto& load) { return plan::elements_of(problem.d_score_tensors[load.tensor]) == 0; });
  return loads;
}

CapturedSums BackwardSteps::captured_sums(int slot, CapturedSums::Pass pass) const {
  const auto [words_at, integers_at] = frame_.captured[slot];
  return {in_workspace<u32>(queue_, words_at), in_workspace<i64>(queue_, integers_at), pass};
}

void BackwardSteps::finish_captured() const {
  const auto pass = forward_.deterministic ? CapturedSums::kAddIntegers : CapturedSums::kAddFloats;
  for (int slot = 0; slot < std::ssize(problem_.d_score_tensors); ++slot) {
    const onchip_tensor& gradient = problem_.d_score_tensors[slot];
    const FinishCapturedParams params{captured_sums(slot, pass), function::tensor_of(gradient),
                                      plan::elements_of(gradient), problem_.accumulate};
    if (params.elements == 0) continue;
    launch(kernel(FinishCapturedConfig{}), blocks_for(params.elements, FinishCapturedParams::kThreads),
           FinishCapturedParams::kThreads, &params, queue_.stream);
  }
}

Kernel BackwardSteps::kernel(const KernelConfig& config) const {
  return kernel_for(forward_.device, config, [&] { return backward_family(problem_, *queue_.machine.arch); });
}

View BackwardSteps::delta() const {
  const i64 tokens = forward_.q_tokens;
  return {in_workspace<float>(queue_, frame_.delta_at), kFloat32, tokens * forward_.heads, 1, tokens, 0};
}

KeyCentres BackwardSteps::centres() const {
  if (!frame_.centres_keys) return {};
  return {in_workspace<u16>(queue_, frame_.centres_at), in_workspace<u32>(queue_, frame_.centre_flags_at),
          forward_.k.dtype, forward_.kv_heads, round_up(forward_.head_dim, kSlabColumns)};
}

PreprocessParams::Centres BackwardSteps::centres_job() const {
  if (!frame_.centres_keys) return {};
  const int warps_in_head = centres().width / KeyCentres::kGroupChannels;
  return {centres(), Divisor(forward_.kv_heads), Divisor(warps_in_head),
          blocks_for(i64{forward_.batch} * forward_.kv_heads * warps_in_head, 1)};
}

RowSoftmaxParams BackwardSteps::softmax_params() const {
  if (frame_.blocks == 0 || forward_.q_tokens == 0) return {};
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
          .warps = warps,
          .lists = {by_origin(forward_.indices, forward_), forward_.top_k},
          .lse_error = lse_error(problem_)};
}

PreprocessParams BackwardSteps::preprocess_params() const {
  const RowOrder order =
      row_order(forward_, PreprocessParams::kTokensPerGroup, forward_.heads, plan::band_heads(forward_));
  return {.out = forward_.out,
          .d_out = problem_.d_out,
          .d_lse = problem_.d_lse,
          .delta = delta(),
          .order = order,
          .staying = frame_.overlap.spare_sms,
          .lead = static_cast<int>(frame_.overlap.lead * order.size),
          .tokens = forward_.q_tokens,
          .dim = forward_.v_head_dim,
          .counters = in_workspace<u32>(queue_, 0),
          .counter_count = static_cast<i64>(frame_.delta_at / sizeof(u32)),
          .softmax = softmax_params(),
          .centres = centres_job()};
}

void BackwardSteps::launch_preprocess(PreprocessParams params) const {
  const PreprocessConfig config = preprocess_config(problem_, *queue_.machine.arch);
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
  launch(preprocess, ctas, 32 * (first.row_warps + centre_warps), first, values_, queue_.stream);
  if (params.staying == 0) return;
  params.counter_count = params.softmax.warps = 0;
  params.staying_stride = Divisor((sms / params.staying - 1) | 1);
  params.row_warps = most_warps;
  launch(preprocess, sms, config.most_threads(), params, values_, queue_.stream);
}

View BackwardSteps::key_gradient(const View& result, size_t parts_at, int dim) const {
  if (frame_.key_parts == 0 || !result.present()) return by_origin(result, forward_);
  return by_origin(dense_floats(queue_, parts_at, {forward_.kv_tokens, forward_.kv_heads, dim}), forward_);
}

void BackwardSteps::launch_postprocess(const PostprocessParams& job, const PostprocessConfig& config) const {
  const int blocks = job.sinks.ctas + job.queries.ctas + job.keys.ctas + job.values.ctas;
  if (blocks == 0) return;
  launch(kernel(config), blocks, PostprocessParams::kThreads, &job, queue_.stream);
}

// The bias's gradient gets a launch of its own, because its rows can have any length. With no parts, it is zeros.
PostprocessParams BackwardSteps::bias_postprocess_params() const {
  PostprocessParams params;
  const int parts = frame_.bias_work.parts();
  if (!problem_.d_bias.present() || parts == 1) return params;
  const MaskLayout sides = plan::own_sides(problem_.d_bias, forward_);
  params.accumulate = problem_.accumulate;
  params.keys = {in_workspace<float>(queue_, frame_.d_bias_parts_at),
                 problem_.d_bias,
                 sides.elements(),
                 parts,
                 sides.queries,
                 sides.heads,
                 sides.keys,
                 blocks_for(sides.elements(), PostprocessParams::kThreads)};
  return params;
}

PostprocessParams::Splits BackwardSteps::splits_job(const View& result, size_t parts_at, int dim, int width) const {
  if (frame_.key_parts == 0 || !result.present()) return {};
  const i64 elements = plan::key_rows(forward_) * dim;
  return {in_workspace<float>(queue_, parts_at),
          result,
          elements,
          frame_.key_parts,
          forward_.kv_tokens,
          forward_.kv_heads,
          dim,
          blocks_for(elements, PostprocessParams::kThreads * width)};
}

PostprocessParams BackwardSteps::postprocess_params(int width) const {
  return {.sequences = plan::sequences_of(forward_),
          .heads = forward_.heads,
          .accumulate = problem_.accumulate,
          .queries = {},
          .sinks = {forward_.sinks, problem_.d_sinks, forward_.lse, delta(),
                    problem_.d_sinks.present() ? forward_.heads : 0},
          .keys = splits_job(problem_.d_k, frame_.d_k_parts_at, forward_.head_dim, width),
          .values = splits_job(problem_.d_v, frame_.d_v_parts_at, forward_.v_head_dim, width)};
}

}  // namespace onchip::cuda
