#include "gpu/plan/mask_plan.hpp"

#include <algorithm>

#include "gpu/plan/common.hpp"

namespace onchip::plan {
namespace {

BlockLists lists_for(const Attention& problem, const WorkGrid& grid, const Divisor& splits, int capacity) {
  if (!problem.mask.present()) return {};
  const MaskLayout sides = own_sides(problem.mask, problem);
  return {.words = nullptr,
          .capacity = max(capacity, 1),
          .with_turns = grid.keeps_keys,
          .sequences = sides.batch,
          .tracks = sides.heads == 1 ? splits : grid.tracks,
          .ranks = Divisor(grid.order.ranks)};
}

}  // namespace

MaskLayout own_sides(const View& view, const Attention& problem) {
  return MaskLayout::of(view, problem.batch, problem.heads, {problem.q_tokens, problem.kv_tokens});
}

int copied_bias_columns(const Attention& problem) {
  const View& bias = problem.bias;
  if (!bias.present()) return 0;
  if (bias.dim_stride == 0 || problem.kv_tokens == 1) return kMostBiasKeys;
  const bool ascends = std::min({bias.batch_stride, bias.token_stride, bias.head_stride}) >= 0;
  return ascends && has_aligned_rows(bias, problem.kv_tokens, kBiasAlignment)
             ? 0
             : round_up(problem.kv_tokens, kBiasAlignment);
}

BlockLists block_lists(const Attention& problem, const ForwardWork& work) {
  const int64_t window =
      int64_t{work.visibility.left} + work.visibility.right + work.tile_tokens() + work.key_grain.value();
  const int keys = static_cast<int>(min<int64_t>(problem.kv_tokens, window));
  return lists_for(problem, work.grid, work.splits, work.splits.ceil(work.block_keys.ceil(keys)));
}

BlockLists block_lists(const Attention& problem, const BackwardWork& work) {
  return lists_for(problem, work.grid, work.splits, work.block_splits.ceil(work.block_rows.ceil(problem.q_tokens)));
}

bool sorts_tiles(const ForwardWork& work, const Machine& machine) {
  const WorkOrder& order = work.grid.order;
  return order.size() > machine.sms && order.ranks > 4;
}

BiasSharers bias_sharers(const Attention& problem) {
  const MaskLayout sides = own_sides(problem.bias, problem);
  if (!problem.bias.present() || sides.queries == 1 || sides.keys == 1) return {};
  // With more, their K and V would crowd L2.
  constexpr int kMost = 4;
  const auto factor = [](int count, int limit) {
    while (limit > 1 && count % limit != 0) --limit;
    return max(limit, 1);
  };
  if (sides.heads == 1) return {.kv_heads = factor(problem.kv_heads, kMost / (problem.heads / problem.kv_heads))};
  return {.sequences = sides.batch == 1 ? factor(problem.batch, kMost) : 1};
}

int64_t spoilt_words(const Attention& problem) {
  if (!problem.mask.present() && !problem.bias.present()) return 0;
  return int64_t{problem.batch} * problem.kv_heads * ceil_div(problem.kv_tokens, 32);
}

MaskSpace take_mask_space(Arena& arena, const Attention& problem, int64_t list_bytes) {
  const MaskLayout bias = own_sides(problem.bias, problem);
  const int64_t bias_row_bytes = int64_t{copied_bias_columns(problem)} * element_bytes(problem.bias.dtype);
  MaskSpace space;
  space.mask_at = arena.take(problem.mask.dtype == ONCHIP_BOOL ? own_sides(problem.mask, problem).bytes() : 0);
  space.bias_at = arena.take(bias.planes() * bias.queries * bias_row_bytes);
  space.lists_at = arena.take(list_bytes);
  space.spoilt_at = arena.take(sizeof(u32) * spoilt_words(problem));
  return space;
}

BiasGradientWork divide_bias_gradient(const Backward& problem, const Machine& machine) {
  const Attention& forward = problem.forward;
  if (!problem.d_bias.present() || query_rows(forward) == 0 || forward.kv_tokens == 0) return {};
  const MaskLayout own = own_sides(problem.d_bias, forward);
  BiasGradientWork work;
  work.lengths = {forward.q_tokens, forward.kv_tokens};
  work.sums_keys = own.keys < forward.kv_tokens;
  work.sums_rows = own.queries < forward.q_tokens;
  work.tiles = work.visits = 1;
  const auto side = [&](int count, bool summed) {
    int& product = summed ? work.visits : work.tiles;
    product = checked_tracks(int64_t{product} * count).value();
    return BiasGradientWork::Side{Divisor(summed ? 1 : count), Divisor(summed ? count : 1)};
  };
  work.key_blocks = side(ceil_div(forward.kv_tokens, kBiasGradientKeys), work.sums_keys);
  work.row_blocks = side(ceil_div(forward.q_tokens, kBiasGradientRows), work.sums_rows);
  work.heads = side(forward.heads, own.heads == 1);
  work.sequences = side(forward.batch, own.batch == 1);
  // Enough for up to four waves, which also bounds the workspace.
  work.splits = clamped(4 * machine.sms / work.tiles, 1, ceil_div(work.visits, 4));
  work.tiles *= work.splits;
  return work;
}

}  // namespace onchip::plan
