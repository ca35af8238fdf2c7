#include "gpu/plan/mask_plan.hpp"

#include <algorithm>

#include "gpu/plan/common.hpp"

namespace onchip::plan {
namespace {

// What a mask function's lists may take, and likewise their StoredBits. Neither limit changes a result.
constexpr int64_t kMostListBytes = 64 << 20;
// A tensor whose summary would be larger goes without.
constexpr int64_t kMostSummaryGroups = 1 << 21;

struct ListShape {
  Divisor splits;
  int capacity, likely_capacity;
  int tokens, heads;  // of a block
};

BlockLists lists_for(const Attention& problem, const WorkGrid& grid, const ListShape& shape) {
  if (!problem.masked()) return {};
  const MaskLayout sides = own_sides(problem.mask, problem);
  const unsigned uses = mask_function_uses(problem);
  const bool by_head = sides.heads > 1 || (uses & function::kUsesHead) != 0;
  const bool by_sequence = sides.batch > 1 || (uses & function::kUsesBatch) != 0 || grid.sequences.is_paged;
  const int tokens = grid.keeps_keys ? problem.kv_tokens : problem.q_tokens;
  BlockLists lists{
      .words = nullptr,
      .capacity = max(shape.capacity, 1),
      .with_turns = grid.keeps_keys && problem.deterministic,
      .sequences = by_sequence && !problem.packed() ? problem.batch : 1,
      .tracks = by_head ? grid.tracks : shape.splits,
      .ranks = Divisor(problem.packed() ? grid.tile_tokens.floor(tokens) + problem.batch + 1 : grid.order.ranks)};
  if (!problem.mask_mod.present()) return lists;
  const auto fitting = [&](int64_t bytes, int least) {
    return static_cast<int>(
        clamped<int64_t>(kMostListBytes / (lists.count() * bytes), least, max(shape.likely_capacity, 1)));
  };
  if (!lists.with_turns) lists.capacity = fitting(sizeof(ListedBlock), 1);
  lists.bits = {.tokens = shape.tokens, .heads = by_head ? shape.heads : 1};
  lists.bits.slots = fitting(int64_t{sizeof(u32)} * lists.bits.slot_words(), 0);
  return lists;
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

unsigned mask_function_uses(const Attention& problem) {
  return problem.mask_mod.present() ? function::program_of(only_mask(problem.mask_mod)).mask_uses : 0;
}

BlockLists block_lists(const Attention& problem, const ForwardWork& work) {
  // Pages set their grain after the workspace is laid out.
  const int grain = work.grid.sequences.is_paged ? work.block_keys.value() : work.key_grain.value();
  const int64_t window = int64_t{work.visibility.left} + work.visibility.right + work.tile_tokens() + grain;
  const auto blocks = [&](int keys) {
    return work.splits.ceil(work.block_keys.ceil(static_cast<int>(min<int64_t>(keys, window))));
  };
  return lists_for(
      problem, work.grid,
      {work.splits, blocks(problem.kv_tokens), blocks(problem.max_kv_len), work.tile_tokens(), work.gqa_heads});
}

BlockLists block_lists(const Attention& problem, const BackwardWork& work) {
  const auto blocks = [&](int queries) { return work.block_splits.ceil(work.block_rows.ceil(queries)); };
  return lists_for(
      problem, work.grid,
      {work.splits, blocks(problem.q_tokens), blocks(problem.max_q_len), work.block_rows.value(), work.tile_heads});
}

bool sorts_tiles(const ForwardWork& work, const Machine& machine) {
  const WorkOrder& order = work.grid.order;
  return !work.grid.sequences.packed() && order.size() > machine.sms && order.ranks > 4;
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

SpoiltKeys spoilt_layout(const Attention& problem, bool paged) {
  const bool packed = problem.packed() && !paged;
  return {nullptr, problem.kv_heads,
          packed ? problem.kv_tokens / 32 + problem.batch + 1 : ceil_div(problem.kv_tokens, 32), packed};
}

int64_t spoilt_words(const Attention& problem, bool paged) {
  // The quantiser deals with keys that are not finite.
  if ((!problem.masked() && !problem.bias.present()) || problem.eight_bits()) return 0;
  const SpoiltKeys layout = spoilt_layout(problem, paged);
  return int64_t{layout.packed ? 1 : problem.batch} * layout.kv_heads * layout.words_in_head;
}

int64_t elements_of(const onchip_tensor& tensor) {
  double elements = tensor.dtype != 0 ? 1 : 0;
  for (int side = 0; side < tensor.rank; ++side) elements *= double(tensor.shape[side]);
  return static_cast<int64_t>(std::min(elements, 0x1p56));
}

int summary_groups(const Function& mask_mod, int slot) {
  const int side = function::program_of(only_mask(mask_mod)).summarised_sides[slot];
  const onchip_tensor& tensor = mask_mod.tensors[slot];
  if (side < 0 || tensor.shape[side] <= function::kSummaryGroup) return 0;
  const int64_t groups =
      elements_of(tensor) / tensor.shape[side] * ceil_div<int64_t>(tensor.shape[side], function::kSummaryGroup);
  return groups <= kMostSummaryGroups ? static_cast<int>(groups) : 0;
}

MaskSpace take_mask_space(Arena& arena, const Attention& problem, int64_t list_bytes, bool paged) {
  const MaskLayout bias = own_sides(problem.bias, problem);
  const int64_t bias_row_bytes = int64_t{copied_bias_columns(problem)} * element_bytes(problem.bias.dtype);
  MaskSpace space;
  space.mask_at = arena.take(problem.mask.dtype == ONCHIP_BOOL ? own_sides(problem.mask, problem).bytes() : 0);
  space.bias_at = arena.take(bias.planes() * bias.queries * bias_row_bytes);
  space.lists_at = arena.take(list_bytes);
  const int64_t spoilt = spoilt_words(problem, paged);
  space.spoilt_at =
      arena.take(sizeof(u32) * (spoilt > 0 && problem.packed() ? spoilt + SpoiltKeys::kSpareWords : spoilt));
  int64_t groups = 0;
  for (int slot = 0; slot < std::ssize(problem.mask_mod.tensors); ++slot)
    groups += summary_groups(problem.mask_mod, slot);
  space.summaries_at = arena.take(sizeof(Interval) * groups);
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
