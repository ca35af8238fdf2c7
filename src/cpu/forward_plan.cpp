#include "cpu/forward_plan.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

// Queries and outputs of one task. The more there are, the fewer times K and V are copied from their tensors, which
// costs more than streaming these from beyond L2.
constexpr int kMaxTaskFloats = 288 * 1024;
// A sequence with fewer panels than this gets split-KV.
constexpr int64_t kEnoughPanels = 64;
constexpr int64_t kMinPartKeys = 8 * kTileKeys;
// Keeps the partial results small beside K and V.
constexpr int64_t kMinPartKeysPerRow = 8;

// Splitting changes the order of sums, so it may depend on nothing but the sequence itself.
int parts_of(const Attention& problem, const Work& head) {
  if (problem.indices.present()) return 1;
  const int64_t panels = ceil_div<int64_t>(head.rows, kPanelRows) * problem.kv_heads;
  const int64_t most = head.keys.size() / std::max(kMinPartKeys, head.rows * kMinPartKeysPerRow);
  return static_cast<int>(std::clamp<int64_t>(most, 1, ceil_div(kEnoughPanels, panels)));
}

void add_tasks(const Attention& problem, const Work& work, int64_t first_partial, double task_cost, ForwardPlan& plan) {
  const int step = rows_between_cuts(problem);
  const int64_t steps = ceil_div<int64_t>(work.rows, step);
  const int64_t max_steps = std::max(kMaxTaskFloats / std::max(problem.head_dim + problem.v_head_dim, 128) / step, 1);
  const int64_t for_balance = std::lround(cost_of(problem, work) / task_cost);
  const int64_t blocks = std::clamp(for_balance, ceil_div(steps, max_steps), steps);
  // Longest first (LPT): under a causal mask, the last rows take longest.
  for (int64_t block = blocks - 1; block >= 0; --block) {
    const int64_t row = steps * block / blocks * step;
    const Work rows = work.slice(row, steps * (block + 1) / blocks * step - row);
    plan.tasks.push_back({rows, first_partial == ForwardPlan::kUnsplit ? first_partial : first_partial + row});
    plan.max_task_rows = std::max(plan.max_task_rows, static_cast<int>(rows.rows));
  }
}

void add_head(const Attention& problem, Work head, double task_cost, ForwardPlan& plan) {
  if (head.rows == 0) return;
  head.keys = visible_keys(problem, head);
  const int parts = parts_of(problem, head);
  if (parts == 1) return add_tasks(problem, head, ForwardPlan::kUnsplit, task_cost, plan);

  plan.splits.push_back({head, parts, plan.partials});
  const auto boundary = [&](int64_t part) {
    return head.keys.begin + static_cast<int>(head.keys.size() * part / parts);
  };
  for (int part = 0; part < parts; ++part) {
    Work work = head;
    work.keys = {boundary(part), boundary(part + 1)};
    add_tasks(problem, work, plan.partials, task_cost, plan);
    plan.partials += head.rows;
  }
}

}  // namespace

ForwardPlan plan_forward(const Attention& problem, int threads, const Pages* pages) {
  ForwardPlan plan;
  const std::vector<Work> heads = whole_heads(problem, pages);
  for (const Work& head : heads) plan.cost += cost_of(problem, head);
  const double task_cost = std::max(plan.cost / (threads * kTasksPerThread), 1.0);
  for (const Work& head : heads) add_head(problem, head, task_cost, plan);
  return plan;
}

}  // namespace onchip::cpu
