#include "gpu/plan/backward_plan.hpp"

#include <algorithm>
#include <cmath>

#include "gpu/plan/common.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kMaxBackwardSplits = 128;

// Rough costs on an H100, in steps of the main loop. They only rank one plan against another.
constexpr double kTileSteps = 1.5;
constexpr double kPartSteps = 0.06;  // writing one tile's float32 dK and dV, and reading them back, holds up the GPU

int cheapest_splits(const Attention& problem, int block_rows, const Machine& machine) {
  const Lengths lengths = typical_lengths(problem);
  if (lengths.queries == 0) return 1;
  const double tiles = double(ceil_div(lengths.keys, kBackwardKeys)) * max(problem.batch, 1) * problem.kv_heads;
  const auto blocks_from = [&](int key) {
    const Range keys{key, min(key + kBackwardKeys, lengths.keys)};
    return double(ceil_div(problem.visibility.rows_of_any(keys, lengths).size(), block_rows));
  };
  const double first = blocks_from(0);
  const double middle = blocks_from(lengths.keys / 2);
  const double last = blocks_from(max(lengths.keys - kBackwardKeys, 0));
  const double most = std::max({first, middle, last});
  const double mean = (first + 2 * middle + last) / 4;
  const int group = problem.heads / problem.kv_heads;

  const auto steps = [&](int splits) {
    const double waves = tiles * splits / machine.sms;
    const double longest = std::ceil(most / splits) * group + kTileSteps;
    const bool even = mean > 0.9 * most;
    const double spread = even ? std::ceil(waves) * longest : waves * (mean / splits * group + kTileSteps);
    return std::max(longest, spread) + (splits > 1 ? tiles * splits * kPartSteps : 0);
  };
  int best = 1;
  double best_steps = 0.9 * steps(1);  // a close call is not worth the workspace
  const double limit = std::min({double{kMaxBackwardSplits}, most, 4 * machine.sms / tiles});
  for (int splits = 2; splits <= limit; ++splits) {
    if (steps(splits) < best_steps) {
      best = splits;
      best_steps = steps(splits);
    }
  }
  return tuned("b_splits", best);
}

// Deterministic tiles of a head wait for one another, so they should start apart, with other heads' in between.
int64_t section_bytes(const Attention& problem, int64_t token_bytes, const Machine& machine) {
  if (!problem.deterministic) return machine.l2_bytes / 12;
  const double eight_heads = 8.0 * double(token_bytes) * typical_lengths(problem).queries;
  return static_cast<int64_t>(std::clamp(eight_heads, 0.25 * double(machine.l2_bytes), 0.6 * double(machine.l2_bytes)));
}

BackwardWork divide_work(const Attention& problem, int block_rows, const Machine& machine) {
  const int splits = cheapest_splits(problem, block_rows, machine);
  const int group = problem.heads / problem.kv_heads;
  const int64_t token_bytes = int64_t{group} * (6 * problem.head_dim + 2 * problem.v_head_dim);  // Q, dO and dQ's sums
  const int64_t section = section_bytes(problem, token_bytes, machine) / 1024 * 1024;
  const WorkGrid grid{
      .sequences = sequences_of(problem),
      .keeps_keys = true,
      .tile_tokens = Divisor(kBackwardKeys),
      .tracks = checked_tracks(int64_t{problem.kv_heads} * splits),
      .sharing_tracks = Divisor(splits),
      .section_tokens = static_cast<int>(section / token_bytes),
      .last_section_tiles = problem.deterministic && problem.packed() ? 0 : last_section_tiles(problem, machine),
      .order = {}};
  return {.grid = grid,
          .visibility = problem.visibility,
          .block_rows = Divisor(block_rows),
          .splits = Divisor(splits),
          .group_heads = group};
}

}  // namespace

BackwardPlan plan_backward(const Backward& problem, const Machine& machine) {
  const Attention& forward = problem.forward;
  BackwardPlan plan;
  plan.passes = backward_passes(problem, *machine.arch);
  const BackwardConfig& config = plan.passes.main;
  plan.work.grid.sequences = sequences_of(forward);
  if (key_rows(forward) > 0 && forward.heads > 0) {
    plan.work = divide_work(forward, config.tiling.rows, machine);
    plan.blocks = order_work(plan.work.grid, machine);
    // A wider band starts several tiles of a head together, and deterministic ones then wait for each other. That pays
    // only if the queries of two heads would overflow L2.
    WorkOrder& order = plan.work.grid.order;
    const bool heads_fit = plan.work.grid.section_tokens / 2 >= forward.q_tokens;
    if (forward.deterministic && heads_fit) order.band = 1;
  }

  // dQ's sums are stored by pairs of rows. Every sequence may end in a partial pair and a partial block.
  const int64_t tokens = int64_t{forward.tensor_batch()} * forward.q_tokens;
  plan.pairs_per_head = (tokens + forward.batch) / 2 + 1;
  plan.turns_per_head = tokens / config.tiling.rows + forward.batch + 1;

  Arena arena;
  plan.main_counter_at = arena.take(sizeof(Tickets::Counter));
  plan.values_counter_at = arena.take(sizeof(Tickets::Counter));
  plan.turns_at = arena.take(sizeof(u32) * forward.heads * plan.turns_per_head);
  plan.delta_at = arena.take(sizeof(float) * query_rows(forward));
  arena.take(sizeof(RowSoftmax) * kBackwardKeys);  // read for rows before the first, and ignored
  plan.softmaxes_at = arena.take(sizeof(RowSoftmax) * query_rows(forward));
  plan.pairs_at = arena.take(plan.pairs_per_head * forward.heads * config.slabs() * QuerySums::kSlabBytes);
  if (const int splits = plan.work.splits.value(); splits > 1) {
    plan.d_k_parts_at = arena.take(sizeof(float) * splits * key_rows(forward) * forward.head_dim);
    plan.d_v_parts_at = arena.take(sizeof(float) * splits * key_rows(forward) * forward.v_head_dim);
  }
  plan.bias_work = divide_bias_gradient(problem, machine);
  if (const int parts = plan.bias_work.parts(); parts > 1) {
    plan.d_bias_parts_at = arena.take(sizeof(float) * parts * own_sides(problem.d_bias, forward).elements());
  }
  const auto list_bytes = [&](const BackwardConfig& pass) {
    return plan.blocks > 0 ? block_lists(forward, plan.work_of(pass)).bytes() : 0;
  };
  plan.masks =
      take_mask_space(arena, forward, max(list_bytes(config), list_bytes(plan.passes.values.value_or(config))));
  plan.workspace_bytes = arena.size();
  return plan;
}

}  // namespace onchip::plan
