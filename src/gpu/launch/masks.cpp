#include "gpu/launch/masks.hpp"

#include "gpu/plan/common.hpp"
#include "portable/mask/list_blocks_params.h"
#include "portable/mask/params.h"

namespace onchip::cuda {
namespace {

constexpr PrepareMaskConfig kMaskPreparer;
constexpr ScreenKeysConfig kKeyScreener;

AlignBiasConfig bias_aligner(const View& bias) { return {bias.dtype == kFloat32}; }

ListBlocksConfig block_lister(Masks::Pass pass) { return {pass == Masks::Pass::kBackward}; }

// These kernels loop over whatever their blocks do not cover at once.
template <typename Params>
void launch_looping(int device, const KernelConfig& config, i64 blocks, const Params& params, void* stream) {
  launch(kernel_for(device, config), static_cast<int>(min<i64>(blocks, 1 << 20)), Params::kThreads, &params, stream);
}

void launch_preparer(int device, const View& dense, const PreparedMask& prepared, void* stream) {
  const i64 starts = dense.batch_stride | dense.token_stride | dense.head_stride | reinterpret_cast<i64>(dense.data);
  const PrepareMaskParams params{dense, prepared, dense.dim_stride == 1 && starts % 16 == 0};
  launch_looping(device, kMaskPreparer, params.spans(), params, stream);
}

}  // namespace

View broadcast_view(void* data, int dtype, const MaskLayout& sides) {
  View view = dense_view(data, dtype, {sides.queries, sides.heads, sides.keys});
  if (sides.batch == 1) view.batch_stride = 0;
  if (sides.queries == 1) view.token_stride = 0;
  if (sides.heads == 1) view.head_stride = 0;
  if (sides.keys == 1) view.dim_stride = 0;
  return view;
}

void Masks::extend(KernelFamily& family, const Attention& problem, Pass pass) {
  if (problem.mask.present()) family.insert(family.end(), {kMaskPreparer, block_lister(pass)});
  if (problem.bias.present()) family.emplace_back(bias_aligner(problem.bias));
  if (problem.mask.present() || problem.bias.present()) family.emplace_back(kKeyScreener);
}

PreparedMask Masks::mask() const {
  const View& given = problem_.mask;
  if (!given.present()) return {};
  return PreparedMask::at(given.dtype == ONCHIP_BOOL ? in_workspace<char>(queue_, space_.mask_at) : given.data,
                          plan::own_sides(given, problem_));
}

View Masks::bias_copy(int columns) const {
  MaskLayout sides = plan::own_sides(problem_.bias, problem_);
  sides.keys = columns;
  return broadcast_view(in_workspace<char>(queue_, space_.bias_at), problem_.bias.dtype, sides);
}

SpoiltKeys Masks::spoilt_keys() const {
  return {in_workspace<u32>(queue_, space_.spoilt_at), problem_.kv_heads, ceil_div(problem_.kv_tokens, 32)};
}

void Masks::screen_keys() const {
  const View& given = problem_.mask;
  const View& bias = problem_.bias;
  const int group = problem_.heads / problem_.kv_heads;
  const ScreenKeysParams params{.k = problem_.k,
                                .v = problem_.v,
                                .bias = bias,
                                .mask = mask(),
                                .visibility = problem_.visibility,
                                .lengths = {problem_.q_tokens, problem_.kv_tokens},
                                .group_heads = group,
                                .distinct_heads = given.head_stride == 0 && bias.head_stride == 0 ? 1 : group,
                                .rows_are_alike = given.token_stride == 0 && bias.token_stride == 0,
                                .head_dim = problem_.head_dim,
                                .v_dim = problem_.v_head_dim,
                                .spoilt = spoilt_keys(),
                                .words = plan::spoilt_words(problem_)};
  launch_looping(problem_.device, kKeyScreener, ceil_div<i64>(params.words, ScreenKeysParams::kWarps), params,
                 queue_.stream);
}

void Masks::stage() const {
  if (problem_.mask.dtype == ONCHIP_BOOL) launch_preparer(problem_.device, problem_.mask, mask(), queue_.stream);
  if (const int columns = plan::copied_bias_columns(problem_); columns > 0) {
    const AlignBiasParams params{problem_.bias, bias_copy(columns), plan::own_sides(problem_.bias, problem_), columns};
    launch_looping(problem_.device, bias_aligner(problem_.bias), ceil_div<i64>(params.runs(), AlignBiasParams::kWarps),
                   params, queue_.stream);
  }
  if (plan::spoilt_words(problem_) > 0) screen_keys();
}

template <typename Work>
BlockLists Masks::list(const Work& work, Pass pass, bool looks_across) const {
  if (!problem_.mask.present()) return {};
  ListParams<Work> params{work, mask(), plan::block_lists(problem_, work)};
  params.lists.words = in_workspace<int>(queue_, space_.lists_at);
  for (int round = 0; round < (looks_across ? 2 : 1); ++round) {
    params.across = round == 1;
    params.runs_beside_previous = round == 0 && pass == Pass::kForward && plan::spoilt_words(problem_) > 0;
    launch_looping(problem_.device, block_lister(pass), ceil_div<i64>(params.warps(), params.kWarps), params,
                   queue_.stream);
  }
  return params.lists;
}

BlockLists Masks::list_blocks(const ForwardWork& work) const {
  return list(work, Pass::kForward, plan::sorts_tiles(work, queue_.machine));
}

BlockLists Masks::list_blocks(const BackwardWork& work) const { return list(work, Pass::kBackward, true); }

AlignedBias Masks::aligned_bias() const {
  if (!problem_.bias.present()) return {};
  const int copied = plan::copied_bias_columns(problem_);
  const int columns = copied > 0 ? copied : problem_.kv_tokens;
  const int keys = plan::own_sides(problem_.bias, problem_).keys;
  const int width = bias_width(problem_.bias.dtype);
  const View bias = copied > 0 ? bias_copy(copied) : problem_.bias;
  return {{bias.data, kBFloat16, bias.batch_stride * width, bias.token_stride * width, bias.head_stride * width, 1},
          keys > 1 ? BiasColumns{(columns - keys) * width, width} : BiasColumns{},
          columns * width};
}

MaskParams Masks::params(Box box, const BlockLists& lists) const {
  MaskParams params;
  params.mask = mask();
  params.lists = lists;
  params.spoilt = spoilt_keys();
  if (!problem_.bias.present()) return params;
  const AlignedBias bias = aligned_bias();
  params.bias = slab_map(bias.view, problem_, {problem_.q_tokens, problem_.heads, bias.width}, box);
  params.bias_columns = bias.columns;
  return params;
}

sm80::MaskParams Masks::sm80_params(const BlockLists& lists) const {
  return {aligned_bias(), mask(), lists, spoilt_keys()};
}

void prepare_mask(const PrepareMask& problem, void* stream) {
  const DeviceScope scope(problem.device);
  launch_preparer(problem.device, problem.mask, PreparedMask::at(problem.prepared, problem.layout), stream);
}

}  // namespace onchip::cuda
