#include "gpu/plan/forward_tiles.hpp"

#include <optional>

#include "core/error.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

// Two warpgroups, with the widest block of keys that fits.
ForwardTiling general_tiling(ForwardConfig config, bool banded, const Arch& arch) {
  // The registers of a consumer that are left for O, S, P and Q. With more than that in use, ptxas spills.
  const int budget = config.consumer_registers() - config.score.registers() - (config.source.gathered() ? 12 : 0) -
                     (config.halves > 1 ? 8 : 0);
  const bool narrow = config.depth <= 64 && config.v_dim <= 64;
  ForwardTiling& tiling = config.tiling;
  const auto fits = [&] {
    const int registers = (config.v_columns() + tiling.keys) / 2 + config.p_registers() + tiling.held_columns / 4;
    return config.shared_bytes() <= arch.shared_bytes && registers <= budget;
  };
  const auto grow = [&](int& amount, int step, int most) {  // to the most that fits
    const int least = amount;
    amount = most;
    while (amount > least && !fits()) amount -= step;
  };
  const bool holds_a_stage_back = config.source.gathered() && !config.source.eight_bit_cache();
  // Halves are as fast without ping-pong, and with it ptxas 13.5 spills.
  tiling = {.keys = 32, .kv_stages = holds_a_stage_back ? 3 : 2, .ping_pong = !narrow && config.halves == 1};
  // Narrower blocks waste less at the edges of a window, and suit the few registers of a producer that gathers pages.
  grow(tiling.keys, 16, config.source.eight_bit_cache() ? 80 : banded || config.source.gathered() ? 96 : 128);
  if (config.score.bias != 0) {
    // A bias is read in whole slabs.
    const int slab_keys = kSlabColumns / bias_width(config.score.bias);
    if (tiling.keys > slab_keys) tiling.keys -= tiling.keys % slab_keys;
    grow(tiling.bias_stages, 1, 3);
  }
  if (holds_a_stage_back) grow(tiling.kv_stages, 1, 4);
  grow(tiling.q_stages, 1, 2);
  if (narrow) grow(tiling.kv_stages, 2, 4);
  grow(tiling.held_columns, 16, narrow || tiling.keys < 128 ? min(config.tile_columns(), 96) : 0);
  return tiling;
}

// Three warpgroups, if a bias leaves room for them.
std::optional<ForwardTiling> tall_biased_tiling(ForwardConfig config, int width, const Arch& arch) {
  ForwardTiling& tiling = config.tiling;
  const bool narrow = width <= 64 && config.score.bias != kFloat32 && !config.score.mask;
  tiling = {.warpgroups = 3, .keys = narrow ? 128 : 64, .q_stages = 2, .bias_stages = 3};
  if (!narrow && config.score == ScoreKind{.bias = config.score.bias}) tiling.held_columns = min(config.depth, 64);
  const auto fits = [&] { return config.shared_bytes() <= arch.shared_bytes; };
  if (!fits()) tiling.q_stages = 1;
  if (!fits()) tiling.bias_stages = 2;
  return fits() ? std::optional(tiling) : std::nullopt;
}

}  // namespace

ForwardFamily::ForwardFamily(const Attention& problem, const Arch& arch, KeySource source) {
  if (problem.qk_type == kE4M3 && !arch.wgmma)
    refuse({arch.name(), " has no kernel for FP8 attention; INT8 attention runs on it"}, ONCHIP_UNSUPPORTED);
  if (problem.descaled() && problem.head_dim % 2 != 0)
    refuse({"the head dim is ", problem.head_dim, "; on a GPU, that of float8_e4m3 inputs must be even"},
           ONCHIP_UNSUPPORTED);
  source.format = source.either_scales();
  const bool fits = is_usual(problem) || (runs_in_halves(problem) && !source.gathered());
  // Hopper's loaders of pages follow no lists of blocks.
  const bool suits_hopper = fits && source.is_usual() && !(source.paged() && problem.masked());
  arch.wgmma&& suits_hopper ? add_hopper(problem, arch, source) : add_sm80(problem, arch, source);
}

void ForwardFamily::add_hopper(const Attention& problem, const Arch& arch, KeySource source) {
  if (source.eight_bit_cache()) source.layout = kPagedKeys;
  const int halves = halves_of(problem);
  const ForwardConfig config{.dtype = forward_dtype(problem),
                             .depth = round_up(problem.head_dim / halves, problem.eight_bits() ? 32 : 16),
                             .v_dim = problem.v_head_dim / halves,
                             .aligned_out = has_aligned_rows(problem.out, problem.v_head_dim, 8),
                             .chunked = problem.visibility.chunk > 0,
                             .source = source,
                             .score = score_kind(problem),
                             .tiling = {},
                             .halves = halves,
                             .eight_bits = eight_bits_of(problem)};
  if (problem.eight_bits()) return add_eight_bits(config, arch);
  add(config, general_tiling(config, problem.visibility.left < kOpenSide, arch), 1, 0);

  // A third warpgroup keeps the exponential unit busier and reads K and V less often, but has only 160 registers.
  const int width = max(config.depth, config.v_columns());
  if (config.score.positional() || config.score.dropout || config.score.tree || width > 128 || source.gathered())
    return;
  if ((config.score.mask && config.score.nonlinear()) || tuned("warpgroups", 0) != 0) return;
  if (config.score.bias != 0) {
    if (const auto tiling = tall_biased_tiling(config, width, arch)) add(config, *tiling, 1.2, 384);
  } else if (width <= 64) {
    add(config, {.warpgroups = 3, .keys = 128, .q_stages = 2}, 1.25, 384);
  } else if (width <= 96) {
    add(config, {.warpgroups = 3, .keys = 96, .q_stages = 2}, 1.15, 768);
  } else {
    add(config, {.warpgroups = 3, .keys = 80, .q_stages = 2}, 1.06, 1536);
  }
}

void ForwardFamily::add_eight_bits(ForwardConfig config, const Arch& arch) {
  const auto add_with = [&](int warpgroups, double speed, int fewest_keys) {
    ForwardTiling& tiling = config.tiling = {.warpgroups = warpgroups,
                                             .keys = kQuantizedBlockKeys,
                                             .q_stages = 2,
                                             .ping_pong = config.depth + config.v_columns() > 256};
    if (config.eight_bits.source == EightBits::kRoundsQueries || config.shared_bytes() > arch.shared_bytes)
      tiling.q_stages = 1;
    tiling.kv_stages = 4;
    if (config.shared_bytes() > arch.shared_bytes) tiling.kv_stages = 2;
    add(config, tiling, speed, fewest_keys);
  };
  add_with(2, 1, 0);
  const bool is_light = !config.score.positional() && !config.score.nonlinear() && !config.score.mask;
  if (is_light && max(config.depth, config.v_columns()) <= 128 && tuned("warpgroups", 0) == 0) add_with(3, 1.2, 384);
}

void ForwardFamily::add(ForwardConfig config, ForwardTiling tiling, double speed, int fewest_keys) {
  config.tiling = {.warpgroups = tuned("warpgroups", tiling.warpgroups),
                   .keys = tuned("keys", tiling.keys),
                   .q_stages = tuned("q_stages", tiling.q_stages),
                   .kv_stages = tuned("kv_stages", tiling.kv_stages),
                   .held_columns = tuned("held", tiling.held_columns),
                   .ping_pong = tuned("turns", tiling.ping_pong),
                   .bias_stages = tuned("bias_stages", tiling.bias_stages)};
  const ForwardKernel kernel{config, config.tiling.rows(), config.tiling.keys, config.threads(),
                             1,      config.aligned_out,   config.source};
  members_.at(size_++) = {kernel, speed, fewest_keys};
}

}  // namespace onchip::plan
