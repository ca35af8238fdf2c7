#include "gpu/plan/backward_tiles.hpp"

#include <span>

#include "core/error.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

bool is_plain(const ScoreKind& score) { return score.folded() && !score.dropout; }

// What a consumer needs beside dK, dV, S and dP. With fewer, ptxas spills.
int other_registers(const BackwardConfig& config) {
  const ScoreKind& score = config.score;
  const int for_p = config.for_values ? 8 : 0;
  if (score.function.registers > 64)
    return score.function.registers - (score.dropout || score.bias != 0 ? 32 : score.nonlinear() ? 40 : 48);
  if (score.dropout && score.bias != 0) return 56 + for_p;
  if (score.dropout || (score.bias != 0 && score.nonlinear())) return 40 + for_p;
  return is_plain(score) ? 32 : 32 + for_p;
}

// Gives up buffers, the least useful first, until the rest fit. Returns whether they do.
bool fit_buffers(BackwardConfig& config, const Arch& arch) {
  BackwardTiling& tiling = config.tiling;
  const auto fits = [&] { return config.shared_bytes() <= arch.shared_bytes; };
  tiling.d_q_buffers = 2;
  tiling.centred_copy = config.centres_keys() && config.slabs() <= 2;
  if (!fits() && config.halves == 1) tiling.own_staging = false;
  if (!fits()) tiling.d_q_buffers = 1;
  if (!fits()) tiling.centred_copy = false;
  if (!fits() && config.score.bias != 0) tiling.bias_stages = 1;
  if (!fits() && !config.for_values) tiling.d_out_stages = 1;
  if (!fits() && !tiling.lockstep) tiling.d_q_buffers = 0;
  return fits();
}

// The tallest block that fits. dQ gets a warpgroup of its own if that leaves the consumers enough registers.
BackwardTiling main_tiling(BackwardConfig config, bool banded, const Arch& arch) {
  const bool row_terms = config.for_values && is_plain(config.score);
  const int sum_registers = (config.depth() + (config.for_values ? config.v_columns() : 0)) / 2;
  const auto serves = [&](int rows, bool lockstep) {
    config.tiling = {
        .rows = rows, .value_parts = rows == 96 ? 2 : rows / 32, .row_terms = row_terms, .lockstep = lockstep};
    return fit_buffers(config, arch) && sum_registers + rows + other_registers(config) <= config.consumer_registers();
  };
  // Blocks of 96 rows do not line up with the keys, which wastes too much at the edges of a window.
  if (config.slabs() == 1 && row_terms && (banded ? serves(128, true) : serves(96, false))) return config.tiling;
  const bool may_share = config.slabs() == 2 && config.for_values;
  for (int rows = tuned("b_rows", 64); rows >= 32; rows -= 16) {
    if (serves(rows, false) || (may_share && serves(rows, true))) break;
  }
  return config.tiling;
}

BackwardTiling values_tiling(BackwardConfig config, const Arch& arch) {
  BackwardTiling& tiling = config.tiling;
  const auto fits = [&] { return config.shared_bytes() <= arch.shared_bytes; };
  // With all of K in registers, the next tile's can be loaded early.
  tiling = {.rows = 96, .d_q_buffers = 0, .held_keys = config.depth(), .row_terms = true};
  const int registers = config.v_columns() / 2 + tiling.rows * 3 / 4 + tiling.held_keys / 4 + other_registers(config);
  const bool usual = is_plain(config.score) && config.depth() % kSlabColumns == 0 && config.halves == 1;
  if (usual && fits() && registers <= config.consumer_registers()) return tiling;
  tiling = {.rows = 64, .d_q_buffers = 0, .held_keys = min(config.depth(), 64)};
  if (!fits()) tiling.bias_stages = 1;
  if (!fits()) tiling.rows = 48;
  return tiling;
}

bool has_aligned_gradients(const Backward& problem) {
  const auto aligned = [](const View& view, int dim) {
    return view.present() ? has_aligned_rows(view, dim, 8) : dim % 8 == 0;
  };
  const int dim = problem.forward.head_dim;
  return aligned(problem.d_q, dim) && aligned(problem.d_k, dim) && aligned(problem.d_v, problem.forward.v_head_dim);
}

// Best first. More keys mean fewer reductions into dQ, and a larger step reads less of shared memory for each product.
constexpr sm80::BackwardTiling kSm80Tilings[] = {{128, 128, 2}, {128, 64, 2}, {128, 64, 1},      {128, 64, 1, true},
                                                 {128, 32, 2},  {128, 32, 1}, {64, 64, 2},       {64, 64, 1},
                                                 {64, 32, 2},   {64, 32, 1},  {64, 32, 1, true}, {32, 64, 1},
                                                 {32, 32, 1},   {64, 16, 1},  {32, 16, 1},       {16, 16, 1}};

// Under `indices` the rows are the heads of one group, which are few unless the heads are wide.
constexpr sm80::BackwardTiling kListedTilings[] = {{128, 16, 1}, {64, 16, 1}, {32, 16, 1}};

}  // namespace

sm80::BackwardConfig sm80_backward_config(const Backward& problem, const Arch& arch) {
  const Attention& forward = problem.forward;
  sm80::BackwardConfig config{.dtype = forward.q.dtype,
                              .head_dim = forward.head_dim,
                              .v_dim = forward.v_head_dim,
                              .aligned_out = has_aligned_gradients(problem),
                              .chunked = forward.visibility.chunk > 0,
                              .indexed = forward.indices.present(),
                              .score = score_kind(forward),
                              .tiling = {}};
  if (config.indexed && forward.deterministic) {
    refuse({"deterministic is set with indices; on a GPU, the gradients of listed keys are added in any order"},
           ONCHIP_UNSUPPORTED);
  }
  const int registers = config.score == ScoreKind{} ? 192 : 176;  // with more in use, ptxas spills
  const bool has_few_rows = config.indexed && max(forward.head_dim, forward.v_head_dim) <= kWidestUsualHead;
  for (const sm80::BackwardTiling& tiling :
       has_few_rows ? std::span<const sm80::BackwardTiling>(kListedTilings) : kSm80Tilings) {
    config.tiling = {tuned("b_keys", tiling.keys), tuned("b_rows", tiling.rows), tuned("b_stages", tiling.stages),
                     tuned("b_reloads", tiling.reloads_values)};
    if (config.sum_registers() <= registers && config.shared_bytes() <= arch.shared_bytes) return config;
  }
  refuse({"the gradients of head dims ", forward.head_dim, " and ", forward.v_head_dim, " need more than the ",
          arch.shared_bytes / 1024, " KB of shared memory of ", arch.name()},
         ONCHIP_UNSUPPORTED);
}

BackwardPasses backward_passes(const Backward& problem, const Arch& arch) {
  const Attention& forward = problem.forward;
  const int halves = halves_of(forward);
  BackwardConfig config{.dtype = forward.q.dtype,
                        .head_dim = forward.head_dim / halves,
                        .v_dim = forward.v_head_dim / halves,
                        .aligned_out = has_aligned_gradients(problem),
                        .chunked = forward.visibility.chunk > 0,
                        .score = score_kind(forward),
                        .tiling = {},
                        .halves = halves};
  BackwardPasses passes;
  if (config.depth() + config.v_columns() > 256 || config.slabs() > 2) {
    passes.values = config;
    passes.values->for_keys = false;
    passes.values->tiling = values_tiling(*passes.values, arch);
    config.for_values = false;
  }
  config.tiling = main_tiling(config, forward.visibility.left < kOpenSide, arch);
  passes.main = config;
  return passes;
}

}  // namespace onchip::plan
