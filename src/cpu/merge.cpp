#include <algorithm>
#include <cmath>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/tensors.hpp"

namespace onchip::cpu {
namespace {

// Reads every part before it writes, so the result may be one of them.
void merge_row(const Merge& problem, const TileOps& ops, RowIndex index) {
  float max = kMinusInfinity;
  for (const Merge::Part& part : problem.parts) max = std::max(max, float_at(part.lse, index));

  float sum = 0;
  RowValues merged;
  RowValues values;
  std::fill_n(merged.begin(), problem.dim, 0.0F);
  for (const Merge::Part& part : problem.parts) {
    const float lse = float_at(part.lse, index);
    if (lse == kMinusInfinity) continue;
    const float weight = std::exp(lse - max);
    sum += weight;
    ops.load(rows_at(part.out, index), 1, problem.dim, {values.data(), 0});
    for (int at = 0; at < problem.dim; ++at) merged[at] += weight * values[at];
  }

  ops.store(merged.data(), sum == 0 ? 0 : 1 / sum, problem.dim, rows_at(problem.result.out, index), false);
  if (problem.result.lse.present()) float_at(problem.result.lse, index) = max + std::log(sum);
}

}  // namespace

void merge(const Merge& problem, const TileOps& ops) {
  for_each_row(problem.batch, problem.tokens, problem.heads, problem.dim * std::ssize(problem.parts),
               [&](RowIndex index) { merge_row(problem, ops, index); });
}

}  // namespace onchip::cpu
