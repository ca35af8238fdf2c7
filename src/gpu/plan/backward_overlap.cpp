#include "gpu/plan/backward_overlap.hpp"

#include <numeric>

#include "gpu/plan/backward_load.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr double kShareOfForwardRate = 0.85;
constexpr double kDeltaLaunchSeconds = 5e-6;
constexpr double kMargin = 1.2;  // deltas that come late cost far more than an SM too many

}  // namespace

int band_heads(const Attention& problem) {
  // A packed batch is worked through sequence by sequence.
  if (problem.packed()) return max(problem.heads, 1);
  int band = min(4, max(problem.heads, 1));
  while (problem.heads % band != 0) ++band;
  return band;
}

Overlap choose_overlap(const Attention& problem, const BackwardPasses& passes, const BackwardWork& work,
                       const Machine& machine) {
  // The host cannot tell how long a mask or a packed batch will take.
  if (!machine.arch->pdl || problem.packed() || problem.masked()) return {};
  const WorkOrder& order = work.grid.order;
  const double bands =
      double(problem.batch) * problem.heads / std::lcm(band_heads(problem), problem.heads / problem.kv_heads);
  const auto share_of = [&](int tracks) { return std::ceil(bands * tracks / order.tracks) / bands; };
  const int running = round_up(ceil_div(machine.sms, order.ranks), order.section);
  // The heads that run at the start need their deltas at once, and those that run at the end cannot be rounded before.
  const double lead = share_of(running), tail = share_of(max(running, order.last_section));
  if (tail >= 1) return {};

  const BackwardConfig& main = passes.main;
  const Arch& arch = *machine.arch;
  const int channels = (passes.values ? 4 : 3) * main.depth() + 2 * main.v_columns();
  const double step = 2.0 * main.tiling.rows * kBackwardKeys * channels / (kShareOfForwardRate * arch.sm_flops);
  const BackwardLoad load(problem, main.tiling.rows);
  const int splits = work.splits.value();
  const auto rows = double(query_rows(problem));
  const double delta_bytes = (1 - lead) * rows * problem.v_head_dim * (2 + element_bytes(problem.out.dtype));
  const double sum_bytes = (1 - tail) * rows * problem.head_dim * 4;

  const double all_bytes = std::min(arch.hbm_bytes, machine.sms * arch.sm_bytes);
  const auto seconds = [&](int spare) {
    const double delta_seconds = spare > 0 ? delta_bytes / arch.sm_bytes : 0;  // of one SM
    const double span = std::max(load.span(splits, machine.sms - spare) * step,
                                 spare > 0 ? kMargin * delta_seconds / spare / (1 - tail) : 0);
    // The postprocess also gets the SMs that the last wave leaves idle.
    const double idle = machine.sms * span - load.steps(splits) * step - delta_seconds;
    const double left_over = std::max(sum_bytes - idle * arch.sm_bytes, 0.0);
    return (spare > 0 ? kDeltaLaunchSeconds : delta_bytes / all_bytes) + span + 1.5 * left_over / all_bytes;
  };
  int best = 0;
  double best_seconds = seconds(0);
  for (int spare = 1; spare <= machine.sms / 4; ++spare) {
    if (const double own = seconds(spare); own < best_seconds) {
      best = spare;
      best_seconds = own;
    }
  }
  best = tuned("b_spare", best);
  return {best, best > 0 ? lead : 1};
}

}  // namespace onchip::plan
