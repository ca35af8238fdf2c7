#include "cpu/backward_plan.hpp"

#include <algorithm>

#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

// Queries and output gradients of one block. The more there are, the fewer passes over K, V and their gradients.
constexpr int kMaxBlockFloats = 192 * 1024;
// A whole head takes five matrix products. Separate tasks for its rows and its keys take seven, as both need scores
// and the gradients of probabilities.
constexpr double kCostOfSeparating = 7.0 / 5.0;
constexpr double kCostOverForward = 5.0 / 2.0;

void add_row_tasks(const Attention& problem, const Work& head, int64_t pieces, BackwardPlan& plan) {
  const int64_t step = round_up<int64_t>(ceil_div(head.rows, pieces), rows_between_cuts(problem));
  for (int64_t row = 0; row < head.rows; row += step) plan.tasks.push_back({head.slice(row, step), true, false});
}

void add_key_tasks(const Attention& problem, const Work& head, int64_t pieces, BackwardPlan& plan) {
  const int step = round_up(static_cast<int>(ceil_div<int64_t>(head.keys.end, pieces)), kTileKeys);
  for (int key = 0; key < head.keys.end; key += step) {
    const Range keys = {key, std::min(key + step, head.keys.end)};
    const Range tokens = problem.visibility.rows_of_any(keys, head.sequence.lengths);
    Work work = head.slice(0, 0);
    if (tokens.size() > 0) {
      // Whole panels, so that the sums are grouped as in a task that has the whole head.
      const int rows = rows_between_cuts(problem);
      const int64_t first = int64_t{tokens.begin} * head.group / rows * rows;
      work = head.slice(first, round_up<int64_t>(int64_t{tokens.end} * head.group, rows) - first);
    }
    work.keys = keys;
    plan.tasks.push_back({work, false, true});
  }
}

}  // namespace

BackwardPlan plan_backward(const Backward& problem, int threads) {
  const Attention& forward = problem.forward;
  const bool query_gradients = problem.d_q.present();
  const bool key_gradients = problem.d_k.present() || problem.d_v.present();
  BackwardPlan plan;
  const std::vector<Work> heads = whole_heads(forward);
  double total = 0;
  int64_t max_rows = 1;
  for (const Work& head : heads) {
    total += cost_of(forward, head);
    max_rows = std::max(max_rows, head.rows);
  }
  plan.cost = total * kCostOverForward;
  const int block_panels = kMaxBlockFloats / (kPanelRows * std::max(forward.head_dim + forward.v_head_dim, 128));
  plan.block_rows = static_cast<int>(std::min<int64_t>(max_rows, block_panels * kPanelRows));
  if (!query_gradients && !key_gradients) return plan;

  const double share = total / threads;
  const double largest_whole = query_gradients && key_gradients ? share * kCostOfSeparating : share / kTasksPerThread;
  for (const Work& head : heads) {
    const double cost = cost_of(forward, head);
    if (cost <= largest_whole) {
      plan.tasks.push_back({head, query_gradients, key_gradients});
      continue;
    }
    const int64_t pieces = static_cast<int64_t>(cost / share * kTasksPerThread) + 1;
    if (query_gradients) add_row_tasks(forward, head, pieces, plan);
    if (key_gradients) add_key_tasks(forward, head, pieces, plan);
  }

  // Tasks are few and long, so the longest go first (LPT).
  for (BackwardPlan::Task& task : plan.tasks) task.cost = cost_of(forward, task.work);
  std::stable_sort(plan.tasks.begin(), plan.tasks.end(), [](const auto& a, const auto& b) { return a.cost > b.cost; });
  return plan;
}

}  // namespace onchip::cpu
