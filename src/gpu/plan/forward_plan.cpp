#include "gpu/plan/forward_plan.hpp"

#include <algorithm>
#include <cmath>

#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kMaxSplits = 128;
// Past this a CTA takes several tiles, because in a packed batch each must look through the sequences before its own.
constexpr int kMostCtasPerSm = 64;

// Rough costs on an H100. They only rank one plan against another.
constexpr double kRowSeconds = 6e-9;  // to start and finish a tile, for each of its rows
constexpr double kCombineSeconds = 3e-6;
constexpr double kWarpMmaShare = 0.4;  // of what wgmma reaches

struct Estimate {
  ForwardChoice choice;
  int gqa_heads = 1;
  double tiles = 0;
  double blocks = 0;  // in an average tile
  double sm_flops = 0;
  int width = 0;  // of K and V together, in one CTA

  // Of a CTA that shares its SM with as many others as fit.
  [[nodiscard]] double tile_seconds(double tile_blocks) const {
    const ForwardKernel& kernel = choice.kernel;
    const double channels = std::max(width, 176);  // narrower heads wait for the softmax
    const double block = 2 * channels * kernel.keys / sm_flops / choice.speed;
    return kernel.ctas_per_sm * kernel.rows * (std::max(tile_blocks, 1.0) * block + kRowSeconds);
  }

  [[nodiscard]] double waves(int splits, const Machine& machine) const {
    return tiles * splits / (machine.in_clusters_of(choice.kernel.halves()).sms * choice.kernel.ctas_per_sm);
  }

  [[nodiscard]] double seconds(int splits, const Machine& machine) const {
    const double all = waves(splits, machine);
    // After a few waves the SMs no longer finish together, so a partial wave costs half of one on average.
    return (all < 4 ? std::ceil(all) : all + 0.5) * tile_seconds(blocks / splits);
  }
};

// Samples a few rows. They are unevenly spaced, or they could all fall on the starts of chunks.
double mean_visible_keys(const Visibility& visibility, Lengths lengths) {
  double keys = 0;
  for (const double share : {0.113, 0.379, 0.621, 0.887}) {
    keys += visibility.keys_of(static_cast<int>(share * lengths.queries), lengths).size();
  }
  return keys / 4;
}

// A token has its own keys under `indices`, and so its own tile.
int tile_tokens(const Attention& problem, const ForwardKernel& kernel, int gqa_heads) {
  return problem.indices.present() ? 1 : kernel.rows / gqa_heads;
}

Estimate estimate(const Attention& problem, const ForwardChoice& choice, int gqa_heads, double keys, const Arch& arch) {
  const Lengths lengths = typical_lengths(problem);
  const ForwardKernel& kernel = choice.kernel;
  const int tokens = tile_tokens(problem, kernel, gqa_heads);
  const double ranks =
      problem.packed() ? std::max(1.0, double(lengths.queries) / tokens + 0.5) : ceil_div(lengths.queries, tokens);
  // A tile spans more keys than one of its rows sees, and its blocks overhang them.
  const Visibility& visibility = problem.visibility;
  const double spread = std::min(tokens, lengths.queries) - 1;
  double blocks = std::ceil(keys / kernel.keys);
  if (problem.indices.present()) {
    blocks = ceil_div(problem.top_k, kernel.keys);
  } else if (visibility.left < kOpenSide) {
    blocks = std::ceil(std::min<double>(keys + spread, lengths.keys) / kernel.keys);
  } else if (keys < lengths.keys) {
    blocks = keys / kernel.keys + 0.5;
  }
  const int packs = problem.heads / gqa_heads;
  const int width = round_up(problem.head_dim, problem.eight_bits() ? 32 : 16) + round_up(problem.v_head_dim, 16);
  const double sm_flops = arch.wgmma && !kernel.is_hopper() ? arch.sm_flops * kWarpMmaShare : arch.sm_flops;
  return {choice, gqa_heads, ranks * max(problem.batch, 1) * packs, blocks, sm_flops, width / kernel.halves()};
}

double combine_seconds(const Attention& problem, int splits, const Arch& arch) {
  const double split_bytes = 2 * sizeof(float) * double(query_rows(problem)) * problem.v_head_dim;
  return splits > 1 ? kCombineSeconds + splits * split_bytes / arch.combine_bytes : 0;
}

// The last row stands for the longest tile; of a packed batch, only the caller's hint can tell.
double longest_blocks(const Attention& problem, const Estimate& tiling) {
  if (problem.indices.present()) return tiling.blocks;
  const bool hinted = problem.packed() && problem.max_kv_len < problem.kv_tokens;
  const int keys = hinted ? problem.max_kv_len : typical_lengths(problem).keys;
  const double seen = problem.visibility.keys_of(0, {1, keys}).size();
  return std::max(tiling.blocks, seen / tiling.choice.kernel.keys);
}

Estimate cheapest_tiling(const Attention& problem, KeySource source, const Machine& machine) {
  const int group = problem.heads / problem.kv_heads;
  const double keys = mean_visible_keys(problem.visibility, typical_lengths(problem));
  const ForwardFamily family(problem, *machine.arch, source);
  Estimate best;
  double best_seconds = INFINITY;
  for (const ForwardChoice& choice : family.members()) {
    if (keys < choice.fewest_keys) continue;
    for (int heads = std::min(group, choice.kernel.rows); heads >= 1; --heads) {
      if (group % heads != 0) continue;
      const Estimate candidate = estimate(problem, choice, heads, keys, *machine.arch);
      // Splits can fill a thin wave, so total work decides. On a tie, more packing means fewer reads of K and V.
      const double work = (candidate.waves(1, machine) + 0.25) * candidate.tile_seconds(candidate.blocks);
      // But the call lasts as long as its longest tile, unless it pays for splitting that.
      const double wait = std::clamp(candidate.tile_seconds(longest_blocks(problem, candidate)) - work, 0.0,
                                     combine_seconds(problem, 2, *machine.arch));
      const double seconds = work + wait;
      if (seconds < 0.995 * best_seconds) {
        best = candidate;
        best_seconds = seconds;
      }
    }
  }
  return best;
}

int cheapest_splits(const Attention& problem, const Estimate& tiling, const Machine& machine) {
  const double longest = longest_blocks(problem, tiling);
  const auto seconds = [&](int splits) {
    return std::max(tiling.seconds(splits, machine), tiling.tile_seconds(longest / splits));
  };
  const double most = std::min<double>(most_splits(problem, tiling.choice.kernel, machine), longest / 2);
  int best = 1;
  double best_seconds = 0.9 * seconds(1);  // a close call is not worth the workspace
  for (int splits = 2; splits <= most; ++splits) {
    const double total = seconds(splits) + combine_seconds(problem, splits, *machine.arch);
    if (total < best_seconds) {
      best = splits;
      best_seconds = total;
    }
  }
  return tuned("splits", best);
}

// Bands leave some SMs idle at the end. In 8 bits the last section mostly fits L2, and can do without.
void narrow_bands(WorkOrder& order, const Attention& problem, const Machine& machine) {
  const double head_bytes = double(problem.kv_tokens) * (problem.head_dim + problem.v_head_dim);
  if (3 * head_bytes * order.last_section / order.sharing > 2 * double(machine.l2_bytes)) return;
  order.band = min(order.band, tuned("band", 1));
}

ForwardWork divide_work(const Attention& problem, const Sequences& sequences, const ForwardCut& cut,
                        const Machine& machine) {
  const auto& [kernel, gqa_heads, splits, seconds] = cut;
  const int group = problem.heads / problem.kv_heads;
  const int64_t section_bytes = machine.l2_bytes / 24 / 1024 * 1024;
  const int token_bytes =
      (problem.head_dim + problem.v_head_dim) * (problem.eight_bits() || kernel.source.eight_bit_cache() ? 1 : 2);
  const BiasSharers sharers = bias_sharers(problem);
  const int together = sharers.sequences * sharers.kv_heads;
  const WorkGrid grid{.sequences = sequences,
                      .keeps_keys = false,
                      .tile_tokens = Divisor(tile_tokens(problem, kernel, gqa_heads)),
                      .tracks = checked_tracks(int64_t{problem.heads} / gqa_heads * splits),
                      .sharing_tracks = Divisor(group / gqa_heads * splits * together),
                      .section_tokens = static_cast<int>(section_bytes / token_bytes / together),
                      .last_section_tiles = last_section_tiles(problem, machine),
                      .order = {}};
  const int grain = problem.bias.present() ? kBiasAlignment : 1;
  // Mask functions count keys from the start, and most keep the first ones. TMA reads zeros past the end of a tensor.
  const bool from_start = problem.mask_mod.present() && problem.visibility.hides_nothing() && kernel.is_hopper() &&
                          !problem.packed() && !problem.bias.present();
  ForwardWork work{.grid = grid,
                   .visibility = problem.visibility,
                   .block_keys = Divisor(kernel.keys),
                   .group_heads = Divisor(group),
                   .splits = Divisor(splits),
                   .key_grain = Divisor(problem.eight_bits() || from_start ? kernel.keys : grain),
                   .grain_from_start = from_start || sequences.is_paged,
                   .bias_sharers = Divisor(sharers.sequences)};
  work.set_gqa_heads(gqa_heads);
  return work;
}

}  // namespace

// Limits the workspace of split-KV to the rows of four waves of tiles.
int most_splits(const Attention& problem, const ForwardKernel& kernel, const Machine& machine) {
  const int64_t room = int64_t{4} * machine.in_clusters_of(kernel.halves()).sms * kernel.rows;
  return static_cast<int>(min<int64_t>(room / query_rows(problem), kMaxSplits));
}

ForwardCut choose_cut(const Attention& problem, KeySource source, const Machine& machine) {
  const Estimate tiling = cheapest_tiling(problem, source, machine);
  const int splits = cheapest_splits(problem, tiling, machine);
  const double waves = std::ceil(tiling.waves(splits, machine));
  return {tiling.choice.kernel, tiling.gqa_heads, splits,
          waves * tiling.tile_seconds(tiling.blocks / splits) + combine_seconds(problem, splits, *machine.arch)};
}

ForwardPlan lay_out(const Attention& problem, const Sequences& sequences, const ForwardCut& cut, const Machine& machine,
                    Arena& arena) {
  const Machine workers = machine.in_clusters_of(cut.kernel.halves());
  ForwardPlan plan{.kernel = cut.kernel, .work = divide_work(problem, sequences, cut, workers)};
  // Hopper's CTAs are persistent. The others are many, and the GPU shares them out as they finish.
  const bool persistent = cut.kernel.is_hopper() || problem.max_multiprocessors > 0;
  plan.blocks = order_work(plan.work.grid, workers.sms * (persistent ? 1 : kMostCtasPerSm));
  if (problem.eight_bits() && cut.kernel.is_hopper()) narrow_bands(plan.work.grid.order, problem, machine);
  if (cut.kernel.is_hopper()) plan.counter_at = arena.take(sizeof(Tickets::Counter));
  if (cut.splits > 1) {
    plan.outs_at = arena.take(sizeof(float) * cut.splits * query_rows(problem) * problem.v_head_dim);
    plan.lses_at = arena.take(sizeof(float) * cut.splits * query_rows(problem));
    if (score_kind(problem).natural()) plan.lse_rests_at = arena.take(sizeof(float) * cut.splits * query_rows(problem));
  }
  plan.masks = take_mask_space(arena, problem, block_lists(problem, plan.work).bytes(), sequences.is_paged);
  return plan;
}

}  // namespace onchip::plan
