#include "plan/backward_tiles.hpp"

#include "plan/common.hpp"
#include "plan/tuning.hpp"

namespace onchip::plan {
namespace {

bool fits(const BackwardConfig& config) { return config.shared_bytes() <= kMaxSharedBytes; }

// Gives up buffers, the least useful first, until the rest fit.
BackwardTiling fitted(BackwardConfig config) {
  BackwardTiling& tiling = config.tiling;
  if (!fits(config)) tiling.own_staging = false;
  if (!fits(config)) tiling.d_q_buffers = 1;
  if (!fits(config)) tiling.d_out_stages = 1;
  if (!fits(config)) tiling.d_q_buffers = 0;
  return tiling;
}

BackwardTiling main_tiling(BackwardConfig config) {
  const bool plain = !config.score.softcap && !config.score.dropout && !config.score.alibi && !config.score.odd_scale;
  const int sums = (config.depth() + (config.for_values ? config.v_columns() : 0)) / 2;
  int rows = 64;
  if (sums <= 64 && config.slabs() == 1 && config.v_dim <= 64 && plain) rows = 128;
  if (config.slabs() > 2 || (config.score.dropout && sums > 96 && config.slabs() == 2)) rows = 48;
  if (config.score.dropout && sums > 96 && config.for_values && (config.slabs() == 1 || config.score.softcap)) rows = 32;
  config.tiling = {.rows = tuned("b_rows", rows), .d_q_buffers = 2, .value_parts = tuned("b_rows", rows) == 48 ? 1 : tuned("b_rows", rows) / 32};
  const BackwardTiling tiling = fitted(config);
  return {.rows = tiling.rows,
          .q_stages = tuned("b_q_stages", tiling.q_stages),
          .d_out_stages = tuned("b_d_out_stages", tiling.d_out_stages),
          .d_q_buffers = tuned("b_buffers", tiling.d_q_buffers),
          .held_keys = tuned("b_k", tiling.held_keys),
          .held_values = tuned("b_v", tiling.held_values),
          .value_parts = tuned("b_parts", tiling.value_parts),
          .own_staging = tuned("b_staging", tiling.own_staging),
          .take_turns = tuned("b_turns", tiling.take_turns),
          .order = tuned("b_order", tiling.order),
          .registers = tuned("b_registers", tiling.registers)};
}

}  // namespace

BackwardPasses backward_passes(const Backward& problem) {
  const Attention& forward = problem.forward;
  const auto aligned = [](const View& view, int dim) { return view.present() ? has_aligned_rows(view, dim, 8) : dim % 8 == 0; };
  BackwardConfig config{.dtype = forward.q.dtype,
                        .head_dim = forward.head_dim,
                        .v_dim = forward.v_head_dim,
                        .aligned_out = aligned(problem.d_q, forward.head_dim) && aligned(problem.d_k, forward.head_dim) &&
                                       aligned(problem.d_v, forward.v_head_dim),
                        .chunked = forward.visibility.chunk > 0,
                        .score = score_kind(forward),
                        .tiling = {}};
  BackwardPasses passes;
  if (config.depth() + config.v_columns() > 256 || config.slabs() > 2) {
    passes.values = config;
    passes.values->for_keys = false;
    passes.values->tiling = {.rows = tuned("v_rows", 64), .d_q_buffers = 0, .held_keys = tuned("v_k", 64), .take_turns = tuned("v_turns", false)};
    config.for_values = false;
  }
  config.tiling = main_tiling(config);
  passes.main = config;
  return passes;
}

}  // namespace onchip::plan
