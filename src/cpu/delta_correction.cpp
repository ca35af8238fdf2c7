#include "cpu/delta_correction.hpp"

#include <cmath>

#include "cpu/row_deltas.hpp"

namespace onchip::cpu {
namespace {

// How far rounding, mostly of the LSE, can take the sum of a whole row's probabilities from 1.
float probability_tolerance(float lse) { return min((16 + std::abs(lse)) * 0x1p-21F, 0x1p-10F); }

}  // namespace

void DeltaCorrection::load_keys(Range tile, Matrix keys) {
  first_key_ = tile.begin;
  ops_.row_norms(keys, tile.size(), problem_.forward.head_dim, key_norms_.data());
}

void DeltaCorrection::add(int index, const Panel& panel, ScoreTile probabilities, ScoreTile gradients) {
  ops_.add_row_sums(panel, probabilities, gradients.data, &key_norms_[probabilities.keys.begin - first_key_],
                    sums_[index]);
}

PerRow<float> DeltaCorrection::factors(int index, const Panel& panel, const RowTerms& terms, Matrix d_q) const {
  const Attention& forward = problem_.forward;
  const RowSums& sums = sums_[index];
  PerRow<float> norms;
  ops_.row_norms(d_q, panel.rows, forward.head_dim, norms.data());
  PerRow<float> factors{};
  for (int row = 0; row < panel.rows; ++row) {
    const RowIndex at = panel.index[row];
    const float lse = terms.lse[row];
    const float sink = forward.sinks.present() ? std::exp(float_at(forward.sinks, {0, 0, at.head}) - lse) : 0;
    const float d_lse = problem_.d_lse.present() ? float_at(problem_.d_lse, at) : 0;
    const float error = d_lse + sink * terms.delta[row] - sums.gradients[row];
    const bool has_norm = norms[row] < std::numeric_limits<float>::max();
    if (has_norm && std::abs(error) * sums.key_norms[row] <= epsilon_of(forward.out) * norms[row]) continue;
    // With a shard of the keys, as in ring attention, dS may have any sum. The missing keys then show in the sum of P
    // or, if they have next to no probability but huge values, in an error that rounding cannot explain.
    const bool is_whole = std::abs(sums.probabilities[row] + sink - 1) <= probability_tolerance(lse);
    if (is_whole && std::abs(error) < float_at(error_bounds_, at)) factors[row] = error * sums.probabilities[row];
  }
  return factors;
}

}  // namespace onchip::cpu
