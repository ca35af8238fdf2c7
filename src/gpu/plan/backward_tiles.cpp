#include "gpu/plan/backward_tiles.hpp"

#include "gpu/plan/common.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

int block_rows(const BackwardConfig& config) {
  const ScoreKind& score = config.score;
  const int sum_registers = (config.depth() + (config.for_values ? config.v_columns() : 0)) / 2;
  if (config.depth() <= 64 && config.v_dim <= 64 && score == ScoreKind{.mask = score.mask}) return 128;
  if (config.slabs() > 2) return 48;
  const bool crowded = score.dropout || (score.bias != 0 && score.nonlinear());
  if (!crowded || sum_registers <= (score.dropout && score.bias != 0 ? 64 : 96)) return 64;
  // With one slab the warpgroups halve the rows, which must stay a multiple of 16.
  return config.slabs() == 1 || (score.nonlinear() && score.dropout) ? 32 : 48;
}

BackwardTiling main_tiling(BackwardConfig config, const Arch& arch) {
  const bool spare_registers = config.slabs() == 4 && config.score == ScoreKind{};
  BackwardTiling& tiling = config.tiling;
  const auto fits = [&] { return config.shared_bytes() <= arch.shared_bytes; };
  for (int rows = tuned("b_rows", block_rows(config));; rows -= 16) {
    tiling = {.rows = rows, .d_q_buffers = 2, .held_keys = spare_registers ? 64 : 0, .value_parts = rows / 32};
    // Gives up buffers, the least useful first, until the rest fit.
    if (!fits()) tiling.own_staging = false;
    if (!fits()) tiling.d_q_buffers = 1;
    if (!fits() && config.score.bias != 0) tiling.bias_stages = 1;
    if (!fits() && !config.for_values) tiling.d_out_stages = 1;
    if (!fits()) tiling.d_q_buffers = 0;
    if (fits() || rows <= 32) break;
  }
  tiling.d_q_buffers = tuned("b_buffers", tiling.d_q_buffers);
  tiling.held_keys = tuned("b_held", tiling.held_keys);
  tiling.lone_d_q = tiling.rows == 128;
  return tiling;
}

BackwardTiling values_tiling(BackwardConfig config, const Arch& arch) {
  BackwardTiling& tiling = config.tiling;
  const auto fits = [&] { return config.shared_bytes() <= arch.shared_bytes; };
  tiling = {.rows = 64, .d_q_buffers = 0, .held_keys = min(config.depth(), 64), .ping_pong = true};
  if (!fits()) tiling.bias_stages = 1;
  if (!fits()) tiling.rows = 48;
  return tiling;
}

}  // namespace

BackwardPasses backward_passes(const Backward& problem, const Arch& arch) {
  const Attention& forward = problem.forward;
  const auto aligned = [](const View& view, int dim) {
    return view.present() ? has_aligned_rows(view, dim, 8) : dim % 8 == 0;
  };
  BackwardConfig config{.dtype = forward.q.dtype,
                        .head_dim = forward.head_dim,
                        .v_dim = forward.v_head_dim,
                        .aligned_out = aligned(problem.d_q, forward.head_dim) &&
                                       aligned(problem.d_k, forward.head_dim) &&
                                       aligned(problem.d_v, forward.v_head_dim),
                        .chunked = forward.visibility.chunk > 0,
                        .score = score_kind(forward),
                        .tiling = {}};
  BackwardPasses passes;
  if (config.depth() + config.v_columns() > 256 || config.slabs() > 2) {
    passes.values = config;
    passes.values->for_keys = false;
    passes.values->tiling = values_tiling(*passes.values, arch);
    config.for_values = false;
  }
  config.tiling = main_tiling(config, arch);
  passes.main = config;
  return passes;
}

}  // namespace onchip::plan
