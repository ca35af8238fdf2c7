#include "plan/forward_tiles.hpp"

#include "plan/common.hpp"
#include "plan/tuning.hpp"

namespace onchip::plan {
namespace {

// Two warpgroups, with the widest block of keys that fits.
ForwardTiling general_tiling(ForwardConfig config, bool banded) {
  // Of a consumer's 232 registers, these may hold fragments before the rest spills.
  const int budget = config.score.alibi || config.score.dropout ? 168 : config.score.softcap ? 180 : 200;
  const bool narrow = config.depth <= 64 && config.v_dim <= 64;
  ForwardTiling& tiling = config.tiling;
  const auto fits = [&] {
    const int registers = config.v_columns() / 2 + tiling.keys * 3 / 4 + tiling.held_columns / 4;
    return config.shared_bytes() <= kMaxSharedBytes && registers <= budget;
  };
  const auto grow = [&](int& amount, int step, int most) {  // to the most that fits
    amount = most;
    while (!fits()) amount -= step;
  };
  tiling = {.keys = 32, .take_turns = !narrow};
  grow(tiling.keys, 16, banded ? 96 : 128);  // narrower blocks overhang a window by less
  grow(tiling.q_stages, 1, 2);
  grow(tiling.kv_stages, 2, narrow ? 4 : 2);
  grow(tiling.held_columns, 16, narrow || tiling.keys < 128 ? lesser(config.depth, 96) : 0);
  return tiling;
}

}  // namespace

ForwardFamily::ForwardFamily(const Attention& problem) {
  const ForwardConfig config{.dtype = problem.q.dtype,
                             .depth = round_up(problem.head_dim, 16),
                             .v_dim = problem.v_head_dim,
                             .aligned_out = has_aligned_rows(problem.out, problem.v_head_dim, 8),
                             .chunked = problem.visibility.chunk > 0,
                             .source = {},
                             .score = score_kind(problem),
                             .tiling = {}};
  add(config, general_tiling(config, problem.visibility.left < kOpenSide), 1, 0);

  // A third warpgroup keeps the exponential unit busier and reads K and V less often, but has only 160 registers.
  const int width = greater(config.depth, config.v_columns());
  if (config.score.alibi || config.score.dropout || width > 128 || tuned("warpgroups", 0) != 0) return;
  if (width <= 64) {
    add(config, {.warpgroups = 3, .keys = 128, .q_stages = 2}, 1.25, 384);
  } else if (width <= 96) {
    add(config, {.warpgroups = 3, .keys = 96, .q_stages = 2}, 1.15, 768);
  } else {
    add(config, {.warpgroups = 3, .keys = 80, .q_stages = 2}, 1.06, 1536);
  }
}

void ForwardFamily::add(ForwardConfig config, ForwardTiling tiling, double speed, int fewest_keys) {
  config.tiling = {.warpgroups = tuned("warpgroups", tiling.warpgroups),
                   .keys = tuned("keys", tiling.keys),
                   .q_stages = tuned("q_stages", tiling.q_stages),
                   .kv_stages = tuned("kv_stages", tiling.kv_stages),
                   .held_columns = tuned("held", tiling.held_columns),
                   .take_turns = tuned("turns", tiling.take_turns)};
  members_.at(size_++) = {config, speed, fewest_keys};
}

}  // namespace onchip::plan
