#include "plan/forward_tiles.hpp"

#include "plan/common.hpp"
#include "plan/tuning.hpp"

namespace onchip::plan {
namespace {

// Of a consumer's 232 registers, these may hold fragments before the rest spills.
int fragment_budget(const ScoreKind& score) { return score.alibi || score.dropout ? 180 : 196; }

int fragment_registers(const ForwardConfig& config) {
  const ForwardTiling& tiling = config.tiling;
  return config.v_columns() / 2 + tiling.keys * 3 / 4 + (tiling.q_in_registers ? config.depth / 4 : 0);
}

// Two warpgroups, with the widest block of keys that fits; what room is left goes to Q.
ForwardTiling general_tiling(ForwardConfig config) {
  ForwardTiling& tiling = config.tiling;
  const auto fits = [&] {
    return config.shared_bytes() <= kMaxSharedBytes && fragment_registers(config) <= fragment_budget(config.score);
  };
  while (!fits()) tiling.keys -= 32;
  tiling.q_in_registers = true;
  if (!fits()) tiling.q_in_registers = false;
  tiling.q_stages = 2;
  if (!fits()) tiling.q_stages = 1;
  return tiling;
}

}  // namespace

ForwardFamily::ForwardFamily(const Attention& problem) {
  const ForwardConfig config{.dtype = problem.q.dtype,
                             .depth = round_up(problem.head_dim, 16),
                             .v_dim = problem.v_head_dim,
                             .aligned_out = has_aligned_rows(problem.out, problem.v_head_dim, 8),
                             .chunked = problem.visibility.chunk > 0,
                             .score = score_kind(problem),
                             .tiling = {}};
  add(config, general_tiling(config));
  // Small heads are bound by the exponentials, and a third warpgroup keeps that unit busier.
  if (config.depth <= 64 && config.v_dim <= 64 && !config.score.alibi && !config.score.dropout && tuned("warpgroups", 0) == 0) {
    add(config, {.warpgroups = 3, .keys = 128, .q_stages = 2, .take_turns = true});
  }
}

void ForwardFamily::add(ForwardConfig config, ForwardTiling tiling) {
  config.tiling = {.warpgroups = tuned("warpgroups", tiling.warpgroups),
                   .keys = tuned("keys", tiling.keys),
                   .q_stages = tuned("q_stages", tiling.q_stages),
                   .kv_stages = tuned("kv_stages", tiling.kv_stages),
                   .q_in_registers = tuned("q_in_registers", tiling.q_in_registers),
                   .take_turns = tuned("take_turns", tiling.take_turns),
                   .share = tuned("share", tiling.share),
                   .hints = tuned("hints", tiling.hints),
                   .experiment = tuned("experiment", tiling.experiment)};
  members_.at(size_++) = config;
}

}  // namespace onchip::plan
