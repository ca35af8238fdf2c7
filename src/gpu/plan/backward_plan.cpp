#include "gpu/plan/backward_plan.hpp"

#include <algorithm>
#include <cmath>

#include "gpu/plan/backward_load.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kMaxBackwardSplits = 128;

// Writing one tile's float32 dK and dV, and reading them back, holds up the GPU for this many steps of the main loop.
constexpr double kPartSteps = 0.06;

int cheapest_splits(const Attention& problem, const BackwardLoad& load, const Machine& machine) {
  if (problem.q_tokens == 0) return 1;
  const auto steps = [&](int splits) {
    return load.span(splits, machine.sms) + (splits > 1 ? load.tiles * splits * kPartSteps : 0);
  };
  int best = 1;
  double best_steps = 0.9 * steps(1);  // a close call is not worth the workspace
  const double limit = std::min(
      {double{kMaxBackwardSplits}, load.most_blocks * problem.heads / problem.kv_heads, 4 * machine.sms / load.tiles});
  for (int splits = 2; splits <= limit; ++splits) {
    if (steps(splits) < best_steps) {
      best = splits;
      best_steps = steps(splits);
    }
  }
  return tuned("b_splits", best);
}

// With grouped heads a block takes several steps, which leaves a tile enough time to wait for the one before.
bool mirrors_tiles(const Attention& problem, int splits) {
  const Visibility& visibility = problem.visibility;
  const bool causal = visibility.left == kOpenSide && visibility.right < kOpenSide && visibility.chunk == 0;
  return problem.deterministic && causal && problem.heads == problem.kv_heads && splits == 1 && !problem.packed() &&
         !problem.masked();
}

// Other deterministic tiles of a head wait for one another, so they should start apart, with other heads' in between.
int64_t section_bytes(const Attention& problem, bool mirrored, int64_t token_bytes, const Machine& machine) {
  if (!problem.deterministic || mirrored) return machine.l2_bytes / 12;
  const double eight_heads = 8.0 * double(token_bytes) * typical_lengths(problem).queries;
  return static_cast<int64_t>(std::clamp(eight_heads, 0.25 * double(machine.l2_bytes), 0.6 * double(machine.l2_bytes)));
}

// The last section goes longest first, so that the SMs finish together. Its deterministic tiles lose time in waits.
int last_tiles(const Attention& problem, bool mirrored, const Machine& machine) {
  if (problem.deterministic && problem.packed()) return 0;
  return last_section_tiles(problem, machine) / (mirrored ? 2 : 1);
}

BackwardWork divide_work(const Attention& problem, int block_rows, int tile_keys, const Machine& machine) {
  const BackwardLoad load(problem, block_rows, tile_keys);
  const int splits = cheapest_splits(problem, load, machine);
  const int group = problem.heads / problem.kv_heads;
  const int head_splits = load.head_splits(splits);
  const int64_t token_bytes = int64_t{group} * (6 * problem.head_dim + 2 * problem.v_head_dim);  // Q, dO and dQ's sums
  const bool mirrored = mirrors_tiles(problem, splits);
  const int64_t section = section_bytes(problem, mirrored, token_bytes, machine) / 1024 * 1024;
  const WorkGrid grid{.sequences = sequences_of(problem),
                      .keeps_keys = true,
                      .tile_tokens = Divisor(tile_keys),
                      .tracks = checked_tracks(int64_t{problem.kv_heads} * splits),
                      .sharing_tracks = Divisor(splits),
                      .section_tokens = static_cast<int>(section / token_bytes),
                      .last_section_tiles = last_tiles(problem, mirrored, machine),
                      .order = {}};
  return {.grid = grid,
          .visibility = problem.visibility,
          .block_rows = Divisor(block_rows),
          .splits = Divisor(splits),
          .block_splits = Divisor(splits / head_splits),
          .tile_heads = group / head_splits};
}

void order_tiles(BackwardFrame& plan, const Attention& problem, int block_rows, int tile_keys, const Machine& machine) {
  plan.work = divide_work(problem, block_rows, tile_keys, machine);
  plan.blocks = order_work(plan.work.grid, machine.sms);
  if (const int splits = plan.work.splits.value(); splits > 1) plan.key_parts = splits;
  // A wider band starts several tiles of a head together, and deterministic ones then wait for each other. That pays
  // only if the queries of two heads would overflow L2.
  WorkOrder& order = plan.work.grid.order;
  const bool heads_fit = plan.work.grid.section_tokens / 2 >= problem.q_tokens;
  if (problem.deterministic && heads_fit) order.band = 1;
  if (mirrors_tiles(problem, plan.work.splits.value())) plan.work.mirrored_tracks = order.tracks - order.last_section;
}

// Under `indices`, a tile is a part of the list of one token and KV head. All add to one part of dK and dV.
void order_listed_tiles(BackwardFrame& plan, const Attention& problem, int tile_keys, const Machine& machine) {
  plan.key_parts = 1;
  if (query_rows(problem) == 0 || problem.top_k == 0) return;
  plan.work.splits = Divisor(ceil_div(problem.top_k, tile_keys));
  plan.work.visibility = problem.visibility;
  plan.work.tile_heads = problem.heads / problem.kv_heads;
  plan.work.grid.tracks = checked_tracks(int64_t{problem.kv_heads} * plan.work.splits.value());
  plan.work.grid.sharing_tracks = plan.work.splits;
  plan.blocks = order_work(plan.work.grid, machine.sms);
}

// Every sequence may end in a partial block.
int64_t turns_per_head(const Attention& problem, int block_rows) {
  return int64_t{problem.tensor_batch()} * problem.q_tokens / block_rows + problem.batch + 1;
}

void take_deltas_and_centres(BackwardFrame& plan, const Backward& problem, bool kernel_centres, Arena& arena) {
  const Attention& forward = problem.forward;
  plan.delta_at = arena.take(sizeof(float) * query_rows(forward));
  plan.centres_keys =
      problem.all_keys && problem.d_q.present() && kernel_centres && plan.blocks > 0 && forward.q_tokens > 0;
  const int64_t slabs =
      plan.centres_keys ? int64_t{forward.batch} * forward.kv_heads * ceil_div(forward.head_dim, kSlabColumns) : 0;
  plan.centres_at = arena.take(slabs * kSlabRowBytes);
  plan.centre_flags_at = arena.take(slabs * sizeof(u32));
}

// These must start as zeros.
void take_captured_sums(BackwardFrame& plan, const Backward& problem, Arena& arena) {
  for (size_t slot = 0; slot < problem.d_score_tensors.size(); ++slot) {
    const int64_t elements = elements_of(problem.d_score_tensors[slot]);
    plan.captured[slot] = {arena.take(sizeof(u32) * elements),
                           arena.take(problem.forward.deterministic ? sizeof(i64) * elements : 0)};
  }
}

void take_key_parts(BackwardFrame& plan, const Attention& problem, Arena& arena) {
  plan.d_k_parts_at = arena.take(sizeof(float) * plan.key_parts * key_rows(problem) * problem.head_dim);
  plan.d_v_parts_at = arena.take(sizeof(float) * plan.key_parts * key_rows(problem) * problem.v_head_dim);
}

void take_bias_parts(BackwardFrame& plan, const Backward& problem, const Machine& machine, Arena& arena) {
  plan.bias_work = divide_bias_gradient(problem, machine);
  if (const int parts = plan.bias_work.parts(); parts > 1) {
    plan.d_bias_parts_at = arena.take(sizeof(float) * parts * own_sides(problem.d_bias, problem.forward).elements());
  }
}

}  // namespace

BackwardWork BackwardPlan::work_of(const BackwardConfig& pass) const {
  BackwardWork own = work;
  own.block_rows = Divisor(pass.tiling.rows);
  const int64_t window_rows = int64_t{work.visibility.left} + work.visibility.right + kBackwardKeys;
  // Tiles that reach a block together would wait in line for it, with no buffer to run ahead into.
  const bool queues = deterministic && pass.for_keys && pass.tiling.d_q_buffers == 0;
  if (window_rows < work.grid.sequences.tokens.queries && !pass.score.mask && !queues) {
    own.period = Divisor(work.block_splits.ceil(own.block_rows.ceil(static_cast<int>(window_rows))));
  }
  return own;
}

BackwardPlan plan_backward(const Backward& problem, const Machine& machine) {
  const Attention& forward = problem.forward;
  BackwardPlan plan;
  plan.deterministic = forward.deterministic;
  plan.passes = backward_passes(problem, *machine.arch);
  const BackwardConfig& config = plan.passes.main;
  plan.work.grid.sequences = sequences_of(forward);
  if (key_rows(forward) > 0 && forward.heads > 0) {
    order_tiles(plan, forward, config.tiling.rows, kBackwardKeys, machine.in_clusters_of(config.halves));
    // Spare SMs would break up clusters.
    if (forward.q_tokens > 0 && config.halves == 1)
      plan.overlap = choose_overlap(forward, plan.passes, plan.work, machine);
    plan.blocks = min(plan.blocks, machine.sms - plan.overlap.spare_sms);
  }

  // dQ's sums are stored by pairs of rows. Every sequence may end in a partial pair.
  const int64_t tokens = int64_t{forward.tensor_batch()} * forward.q_tokens;
  plan.pairs_per_head =
      forward.packed() ? (tokens + forward.batch) / 2 + 1 : int64_t{forward.batch} * ceil_div(forward.q_tokens, 2);
  plan.turns_per_head = turns_per_head(forward, config.tiling.rows);

  const int64_t summed_heads = int64_t{forward.heads} * config.halves;
  Arena arena;
  plan.main_counter_at = arena.take(sizeof(Tickets::Counter));
  plan.values_counter_at = arena.take(sizeof(Tickets::Counter));
  plan.turns_at = arena.take(sizeof(u32) * summed_heads * plan.turns_per_head);
  plan.arrived_at = arena.take(sizeof(u32) * forward.batch * forward.kv_heads);
  take_captured_sums(plan, problem, arena);
  take_deltas_and_centres(plan, problem, config.centres_keys(), arena);
  const bool sums_rows = plan.centres_keys && config.sums_rows();
  plan.row_sums_at =
      arena.take(sums_rows ? sizeof(float) * summed_heads * plan.turns_per_head * config.tiling.rows : 0);
  arena.take(sizeof(RowSoftmax) * kBackwardKeys);  // read for rows before the first, and ignored
  plan.softmaxes_at = arena.take(sizeof(RowSoftmax) * query_rows(forward));
  plan.pairs_at = arena.take(plan.pairs_per_head * summed_heads * config.slabs() * QuerySums::kPairBytes);
  take_key_parts(plan, forward, arena);
  take_bias_parts(plan, problem, machine, arena);
  const auto list_bytes = [&](const BackwardConfig& pass) {
    return plan.blocks > 0 ? block_lists(forward, plan.work_of(pass)).bytes() : 0;
  };
  plan.masks =
      take_mask_space(arena, forward, max(list_bytes(config), list_bytes(plan.passes.values.value_or(config))));
  plan.workspace_bytes = arena.size();
  return plan;
}

Sm80BackwardPlan plan_sm80_backward(const Backward& problem, const Machine& machine) {
  const Attention& forward = problem.forward;
  Sm80BackwardPlan plan;
  plan.config = sm80_backward_config(problem, *machine.arch);
  const int keys = plan.config.tiling.keys, rows = plan.config.tiling.rows;
  plan.work.grid.sequences = sequences_of(forward);
  if (key_rows(forward) > 0 && forward.heads > 0) {
    plan.config.indexed ? order_listed_tiles(plan, forward, keys, machine)
                        : order_tiles(plan, forward, rows, keys, machine);
  }
  plan.turns_per_head = forward.deterministic && problem.d_q.present() ? turns_per_head(forward, rows) : 0;

  Arena arena;
  plan.main_counter_at = arena.take(sizeof(u32));
  plan.turns_at = arena.take(sizeof(u32) * forward.heads * plan.turns_per_head);
  const int depth = plan.config.depth();
  plan.squares_at = arena.take(sizeof(float) * (round_up<int64_t>(query_rows(forward), 8) * depth +
                                                2 * sm80::QuerySquares::margin_floats(depth)));
  if (plan.config.indexed) take_key_parts(plan, forward, arena);
  take_captured_sums(plan, problem, arena);
  take_deltas_and_centres(plan, problem, plan.config.centres_keys(), arena);
  plan.softmaxes_at = arena.take(sizeof(RowSoftmax) * query_rows(forward));
  if (!plan.config.indexed) take_key_parts(plan, forward, arena);
  take_bias_parts(plan, problem, machine, arena);
  plan.masks = take_mask_space(arena, forward, plan.blocks > 0 ? block_lists(forward, plan.work).bytes() : 0);
  plan.workspace_bytes = arena.size();
  return plan;
}

}  // namespace onchip::plan
