#include "plan/forward_plan.hpp"

#include <algorithm>
#include <cmath>

#include "plan/common.hpp"
#include "plan/forward_tiles.hpp"
#include "plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kMaxSplits = 128;

// Rough costs on an H100. They only rank one plan against another.
constexpr double kFlopsPerSecond = 6e12;  // of one multiprocessor
constexpr double kTileSeconds = 0.7e-6;
constexpr double kMergeSeconds = 3e-6;
constexpr double kMergeBytesPerSecond = 2e12;

struct Estimate {
  ForwardConfig config;
  int packed_heads = 1;
  double tiles = 0;
  double blocks = 0;  // in an average tile

  [[nodiscard]] double tile_seconds(int splits) const {
    const double width = std::max(config.depth + config.v_columns(), 160);  // narrower heads wait for the softmax
    const double block = 2 * width * config.tiling.rows() * config.tiling.keys / kFlopsPerSecond;
    const double gain = config.tiling.warpgroups == 3 ? 1.1 : 1;
    return std::max(blocks / splits, 1.0) * block / gain + kTileSeconds;
  }

  [[nodiscard]] double seconds(int splits, const Machine& machine) const {
    const double waves = tiles * splits / machine.multiprocessors;
    // After a few waves, uneven tiles have blurred their edges.
    return (waves < 4 ? std::ceil(waves) : waves + 0.5) * tile_seconds(splits);
  }
};

Estimate estimate(const Attention& problem, const ForwardConfig& config, int packed_heads) {
  const Lengths lengths = typical_lengths(problem);
  const int tokens = config.tiling.rows() / packed_heads;
  const double ranks = problem.packed() ? std::max(1.0, double(lengths.queries) / tokens + 0.5)
                                        : ceil_div(lengths.queries, tokens);
  // A few tiles, evenly spread, stand for all.
  const int whole_ranks = ceil_div(lengths.queries, tokens);
  const int samples = std::min(whole_ranks, 4);
  double blocks = 0;
  for (int sample = 0; sample < samples; ++sample) {
    const int end = lengths.queries - static_cast<int>((sample + 0.5) * whole_ranks / samples) * tokens;
    const Range keys = problem.visibility.keys_of_any({greater(end - tokens, 0), end}, lengths);
    blocks += ceil_div(keys.size(), config.tiling.keys);
  }
  if (whole_ranks > 2 * samples && problem.visibility.left + int64_t{problem.visibility.right} >= kOpenSide) {
    // Here the samples' own rounding would be noise, so the middle row speaks instead.
    const int middle = problem.visibility.keys_of(lengths.queries / 2, lengths).size();
    blocks = samples * (double(middle) / config.tiling.keys + 0.5);
  }
  const int packs = problem.heads / packed_heads;
  return {config, packed_heads, ranks * greater(problem.batch, 1) * packs, blocks / samples};
}

Estimate cheapest_tiling(const Attention& problem, const Machine& machine) {
  const int group = problem.heads / problem.kv_heads;
  const ForwardFamily family(problem);
  Estimate best;
  double best_seconds = INFINITY;
  for (const ForwardConfig& config : family.members()) {
    for (int heads = std::min(group, config.tiling.rows()); heads >= 1; --heads) {
      if (group % heads != 0 || heads != tuned("packed_heads", heads)) continue;
      const Estimate candidate = estimate(problem, config, heads);
      // Splits can fill a thin wave, so total work decides. On a tie, more packing means fewer reads of K and V.
      const double seconds = (candidate.tiles + 0.25 * machine.multiprocessors) * candidate.tile_seconds(1);
      if (seconds < 0.995 * best_seconds) {
        best = candidate;
        best_seconds = seconds;
      }
    }
  }
  return best;
}

int cheapest_splits(const Attention& problem, Estimate tiling, const Machine& machine) {
  if (problem.packed() && tiling.tiles < machine.multiprocessors && problem.max_kv_len < problem.kv_tokens) {
    // One wave lasts as long as its longest sequence.
    const int longest = problem.visibility.keys_of(0, {1, problem.max_kv_len}).size();
    tiling.blocks = std::max(tiling.blocks, double(longest) / tiling.config.tiling.keys);
  }
  const double most = std::min({double{kMaxSplits}, tiling.blocks / 2, 4 * machine.multiprocessors / tiling.tiles});
  const double split_bytes = 2.0 * sizeof(float) * double(query_rows(problem)) * problem.v_head_dim;
  int best = 1;
  double best_seconds = 0.9 * tiling.seconds(1, machine);  // a close call is not worth the workspace
  for (int splits = 2; splits <= most; ++splits) {
    const double seconds = tiling.seconds(splits, machine) + kMergeSeconds + splits * split_bytes / kMergeBytesPerSecond;
    if (seconds < best_seconds) {
      best = splits;
      best_seconds = seconds;
    }
  }
  return tuned("splits", best);
}

ForwardWork divide_work(const Attention& problem, const Estimate& tiling, int splits, const Machine& machine) {
  const int group = problem.heads / problem.kv_heads;
  const int64_t section_bytes = tuned("section_kb", machine.l2_bytes / 6 / 1024) * 1024;
  const WorkGrid grid{.sequences = sequences_of(problem),
                      .keeps_keys = false,
                      .tile_tokens = Divisor(tiling.config.tiling.rows() / tiling.packed_heads),
                      .tracks = checked_tracks(int64_t{problem.heads} / tiling.packed_heads * splits),
                      .sharing_tracks = Divisor(group / tiling.packed_heads * splits),
                      .section_tokens = static_cast<int>(section_bytes / 2 / (problem.head_dim + problem.v_head_dim)),
                      .last_section_tiles = last_section_tiles(problem, machine),
                      .order = {}};
  return {.grid = grid,
          .visibility = problem.visibility,
          .block_keys = Divisor(tiling.config.tiling.keys),
          .group_heads = Divisor(group),
          .splits = Divisor(splits),
          .packed_heads = tiling.packed_heads};
}

}  // namespace

ForwardPlan plan_forward(const Attention& problem, const Machine& machine) {
  ForwardPlan plan;
  const int64_t rows = query_rows(problem);
  if (rows == 0) return plan;

  const Estimate tiling = cheapest_tiling(problem, machine);
  const int splits = cheapest_splits(problem, tiling, machine);
  plan.config = tiling.config;
  plan.work = divide_work(problem, tiling, splits, machine);
  plan.blocks = order_work(plan.work.grid, machine);

  Arena arena;
  plan.counter_at = arena.take(sizeof(Tickets::Counter));
  if (splits > 1) {
    plan.outs_at = arena.take(sizeof(float) * splits * rows * problem.v_head_dim);
    plan.lses_at = arena.take(sizeof(float) * splits * rows);
  }
  plan.workspace_bytes = arena.size();
  return plan;
}

}  // namespace onchip::plan
