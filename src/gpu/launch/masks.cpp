#include "gpu/launch/masks.hpp"

#include "gpu/plan/common.hpp"
#include "portable/mask/function_params.h"
#include "portable/mask/list_blocks_params.h"
#include "portable/mask/params.h"

namespace onchip::cuda {
namespace {

constexpr PrepareMaskConfig kMaskPreparer;
constexpr int kPagedScreeningWarps = 64;

AlignBiasConfig bias_aligner(const View& bias) { return {bias.dtype == kFloat32}; }

function::Kind mask_kind(const Function& mask_mod) { return plan::function_kind(plan::only_mask(mask_mod)); }

ListBlocksConfig block_lister(const Attention& problem, Masks::Pass pass) {
  return {pass == Masks::Pass::kBackward, mask_kind(problem.mask_mod)};
}

ScreenKeysConfig key_screener(const Attention& problem) { return {mask_kind(problem.mask_mod)}; }

// These kernels loop over whatever their blocks do not cover at once.
template <typename Params>
void launch_looping(int device, const KernelConfig& config, i64 blocks, const Params& params, void* stream,
                    std::span<const std::byte> values = {}) {
  launch(kernel_for(device, config), static_cast<int>(min<i64>(blocks, 1 << 20)), Params::kThreads, params, values,
         stream);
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
  if (problem.mask.present()) family.emplace_back(kMaskPreparer);
  if (problem.masked()) family.emplace_back(block_lister(problem, pass));
  if (!problem.mask_mod.tensors.empty()) family.emplace_back(SummariseConfig{});
  if (problem.bias.present()) family.emplace_back(bias_aligner(problem.bias));
  if ((problem.masked() || problem.bias.present()) && !problem.eight_bits()) family.emplace_back(key_screener(problem));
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
  SpoiltKeys keys = plan::spoilt_layout(problem_, sequences_.is_paged);
  keys.words = in_workspace<u32>(queue_, space_.spoilt_at);
  return keys;
}

std::vector<Interval*> Masks::summaries() const {
  std::vector<Interval*> all;
  auto* next = in_workspace<Interval>(queue_, space_.summaries_at);
  for (int slot = 0; slot < std::ssize(problem_.mask_mod.tensors); ++slot) {
    const int groups = plan::summary_groups(problem_.mask_mod, slot);
    all.push_back(groups > 0 ? next : nullptr);
    next += groups;
  }
  return all;
}

std::vector<std::byte> Masks::values_of(const function::Functions& functions) const {
  if (!functions[function::kScoreFunction].present() && !functions[function::kMaskFunction].present()) return {};
  return function::values_of(functions, plan::score_params(problem_).outer, summaries());
}

std::vector<std::byte> Masks::values() const { return values_of(plan::functions_of(problem_)); }

void Masks::summarise() const {
  const Function& mask_mod = problem_.mask_mod;
  const std::vector<Interval*> all = summaries();
  for (int slot = 0; slot < std::ssize(all); ++slot) {
    if (all[slot] == nullptr) continue;
    SummariseParams params{function::tensor_of(mask_mod.tensors[slot]), mask_mod.tensors[slot].dtype,
                           function::program_of(plan::only_mask(mask_mod)).summarised_sides[slot],
                           plan::summary_groups(mask_mod, slot)};
    params.tensor.summary = all[slot];
    launch_looping(problem_.device, SummariseConfig{}, ceil_div(params.groups, SummariseParams::kWarps), params,
                   queue_.stream);
  }
}

void Masks::screen_keys() const {
  const View& given = problem_.mask;
  const View& bias = problem_.bias;
  const int group = problem_.heads / problem_.kv_heads;
  const unsigned uses = plan::mask_function_uses(problem_);
  const bool by_head = given.head_stride != 0 || bias.head_stride != 0 || (uses & function::kUsesHead) != 0;
  const bool by_row = given.token_stride != 0 || bias.token_stride != 0 || (uses & function::kUsesRow) != 0;
  const int words = spoilt_keys().words_in_head;
  const int warps_in_head = sequences_.is_paged ? min(words, kPagedScreeningWarps) : words;
  const ScreenKeysParams params{.k = sequences_.is_paged ? View{} : by_origin(problem_.k, problem_),
                                .v = by_origin(problem_.v, problem_),
                                .bias = bias,
                                .mask = mask(),
                                .visibility = problem_.visibility,
                                .sequences = sequences_,
                                .group_heads = group,
                                .distinct_heads = by_head ? group : 1,
                                .rows_are_alike = !by_row,
                                .head_dim = problem_.head_dim,
                                .v_dim = problem_.v_head_dim,
                                .spoilt = spoilt_keys(),
                                .warps_in_head = warps_in_head,
                                .warps = plan::spoilt_words(problem_, sequences_.is_paged) / words * warps_in_head};
  launch_looping(problem_.device, key_screener(problem_), ceil_div<i64>(params.warps, ScreenKeysParams::kWarps), params,
                 queue_.stream, values_of(plan::only_mask(problem_.mask_mod)));
}

void Masks::stage() const {
  if (!problem_.masked() && !problem_.bias.present()) return;
  summarise();
  if (problem_.mask.dtype == ONCHIP_BOOL) launch_preparer(problem_.device, problem_.mask, mask(), queue_.stream);
  if (const int columns = plan::copied_bias_columns(problem_); columns > 0) {
    const AlignBiasParams params{problem_.bias, bias_copy(columns), plan::own_sides(problem_.bias, problem_), columns};
    launch_looping(problem_.device, bias_aligner(problem_.bias), ceil_div<i64>(params.runs(), AlignBiasParams::kWarps),
                   params, queue_.stream);
  }
  if (plan::spoilt_words(problem_, sequences_.is_paged) > 0) screen_keys();
}

template <typename Work>
BlockLists Masks::list(const Work& work, Pass pass, bool sorts) const {
  if (!problem_.masked()) return {};
  ListParams<Work> params{work, mask(), plan::block_lists(problem_, work)};
  BlockLists& lists = params.lists;
  lists.words = in_workspace<int>(queue_, space_.lists_at);
  lists.bits.words = in_workspace<u32>(queue_, space_.lists_at + lists.list_bytes());
  const std::vector<std::byte> values = values_of(plan::only_mask(problem_.mask_mod));
  const auto run = [&](i64 ctas) {
    ctas = max(ctas, ceil_div<i64>(params.warps(), params.kWarps));
    if (ctas > 0) launch_looping(problem_.device, block_lister(problem_, pass), ctas, params, queue_.stream, values);
  };
  params.runs_beside_previous = pass == Pass::kForward && plan::spoilt_words(problem_, sequences_.is_paged) > 0;
  run(problem_.mask_mod.present() ? lists.count() : 0);
  params.across = true;
  params.runs_beside_previous = false;
  params.sorts = sorts;
  // About a wave.
  if (lists.bits.slots > 0) params.ctas_in_list = static_cast<int>(max<i64>(4 * queue_.machine.sms / lists.count(), 1));
  run(lists.count() * params.ctas_in_list);
  return lists;
}

BlockLists Masks::list_blocks(const ForwardWork& work) const {
  return list(work, Pass::kForward, plan::sorts_tiles(work, queue_.machine));
}

BlockLists Masks::list_blocks(const BackwardWork& work) const { return list(work, Pass::kBackward, false); }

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

void classify_tiles(const Classify& problem, void* stream) {
  const ClassifyParams params{problem.any_kept, problem.all_kept,  problem.lengths,  problem.batch,
                              problem.heads,    problem.tile_rows, problem.tile_keys};
  if (params.runs() == 0) return;
  const DeviceScope scope(problem.device);
  const std::vector<Interval*> no_summaries(problem.mask_mod.tensors.size());
  launch_looping(problem.device, ClassifyConfig{mask_kind(problem.mask_mod)}, params.runs(), params, stream,
                 function::values_of(plan::only_mask(problem.mask_mod), 1, no_summaries));
}

}  // namespace onchip::cuda
