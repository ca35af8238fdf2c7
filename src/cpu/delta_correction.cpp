#include "cpu/delta_correction.hpp"

#include <cmath>

namespace onchip::cpu {
namespace {

// sum += weight * (rows[0] + rows[1] + ...)
void add_rows(const TileOps& ops, float weight, Matrix rows, int count, int columns, float* sum) {
  ops.multiply({.left = &weight,
                .right = rows,
                .result = {sum, 0},
                .rows = 1,
                .columns = columns,
                .depth = count,
                .old_weights = kOnes<1>.data()});
}

// How far rounding, mostly of the LSE, can take the sum of a whole row's probabilities from 1.
float probability_tolerance(float lse) { return min((16 + std::abs(lse)) * 0x1p-21F, 0x1p-10F); }

}  // namespace

DeltaCorrection::DeltaCorrection(const Backward& problem, const TileOps& ops, const Scoring& scoring, int block_rows)
    : problem_(problem), ops_(ops), scoring_(scoring), weighted_keys_(block_rows, problem.forward.head_dim) {}

void DeltaCorrection::start(int64_t rows) {
  sums_.assign(ceil_div<int64_t>(rows, kPanelRows), {});
  weighted_keys_.zero(rows);
}

void DeltaCorrection::add_sums(int index, const Panel& panel, ScoreTile probabilities, ScoreTile gradients) {
  const auto add = [&](ScoreTile tile, PerRow<float>& sums) {
    add_rows(ops_, 1, {tile.data, kPanelRows}, tile.keys.size(), panel.rows, sums.data());
  };
  add(probabilities, sums_[index].probabilities);
  add(gradients, sums_[index].gradients);
}

void DeltaCorrection::add_keys(int index, const Panel& panel, ScoreTile weights, Matrix keys) {
  scoring_.sum_over_keys(panel, weights, keys, problem_.forward.head_dim, kOnes<kPanelRows>,
                         weighted_keys_.from_row(index * kPanelRows));
}

void DeltaCorrection::apply(int index, const Panel& panel, const RowTerms& terms, const View& error_bounds,
                            Matrix d_q) const {
  const Attention& forward = problem_.forward;
  for (int row = 0; row < panel.rows; ++row) {
    const RowIndex at = panel.index[row];
    const float lse = terms.lse[row];
    const float sink = forward.sinks.present() ? std::exp(float_at(forward.sinks, {0, 0, at.head}) - lse) : 0;
    const float d_lse = problem_.d_lse.present() ? float_at(problem_.d_lse, at) : 0;
    const float error = d_lse + sink * terms.delta[row] - sums_[index].gradients[row];
    // With a shard of the keys, as in ring attention, dS may have any sum. The missing keys then show in the sum of P
    // or, if they have next to no probability but huge values, in an error that rounding cannot explain.
    const bool is_whole = std::abs(sums_[index].probabilities[row] + sink - 1) <= probability_tolerance(lse);
    if (is_whole && std::abs(error) < float_at(error_bounds, at)) {
      add_rows(ops_, error, weighted_keys_.from_row(index * kPanelRows + row), 1, forward.head_dim, d_q.row(row));
    }
  }
}

}  // namespace onchip::cpu
