#include "cpu/scoring.hpp"

namespace onchip::cpu {
namespace {

bool leaves_some_range(const Panel& panel, Range keys) {
  return keys.begin < panel.keys_of_all.begin || keys.end > panel.keys_of_all.end;
}

// A hidden pair has probability 0, which does not cancel NaN or infinity. So this goes row by row, with zeros for the
// terms that the row does not count; the others keep their order, and so the result keeps its bits.
template <typename Counts>
void multiply_counted_terms(const TileOps& ops, Product product, Counts counts) {
  const Matrix right = product.right;
  const MatrixBuffer counted(product.depth, product.columns);
  const int rows = std::exchange(product.rows, 1);
  product.right = counted.from_row(0);
  for (int row = 0; row < rows; ++row) {
    for (int term = 0; term < product.depth; ++term) {
      const float* values = counts(row, term) ? right.row(term) : kZeroRow.data();
      std::copy_n(values, round_up(product.columns, ops.lanes), counted.row(term));
    }
    ops.multiply(product);
    product.left += product.left_row_stride;
    product.result = product.result.from_row(1);
    ++product.old_weights;
  }
}

}  // namespace

Scoring::Scoring(const Attention& problem, const MaskBounds& bounds, const TileOps& ops)
    : problem_(problem), ops_(ops), dropout_seed_(problem.dropout_seed), mask_(problem, bounds, ops) {
  if (problem.score_mod.present()) function_.emplace(problem, ops);
  if (problem.dropout_seed_tensor.present()) dropout_seed_ = *problem.dropout_seed_tensor.as<uint64_t>();
}

void Scoring::describe(const Work& rows, Panel& panel) const {
  const Sequence& sequence = rows.sequence;
  const Visibility visibility = visibility_of(problem_, rows);
  panel = {};
  panel.sequence = sequence.index;
  panel.first_position = sequence.lengths.position(0);
  panel.rows = static_cast<int>(rows.rows);
  panel.keys_of_any = visible_keys(problem_, rows);
  panel.keys_of_all = visibility.keys_of_all(rows.tokens(), sequence.lengths);
  for (int row = 0; row < panel.rows; ++row) {
    const RowIndex index = rows.query_index(row);
    const int token = index.token - sequence.first_query;
    const Range keys = visibility.keys_of(token, sequence.lengths);
    panel.index[row] = index;
    panel.key_begin[row] = keys.begin;
    panel.key_end[row] = keys.end;
    panel.position[row] = sequence.lengths.position(token);
    if (problem_.alibi_slopes.present()) {
      panel.alibi_slope[row] = float_at(problem_.alibi_slopes, {sequence.index, 0, index.head});
    }
    if (problem_.dropout > 0) {
      panel.dropout[row] = dropout_row(dropout_head_key(dropout_seed_, sequence.index, index.head), token);
    }
  }
}

void Scoring::modify(const Panel& panel, ScoreTile scores, float* derivatives, float* function_inputs) {
  if (problem_.softcap != 0) ops_.cap_scores(panel, scores, problem_.softcap, derivatives);
  if (function_inputs != nullptr) std::copy_n(scores.data, scores.keys.size() * kPanelRows, function_inputs);
  if (function_) function_->apply(panel, scores, derivatives);
  mask_.add_bias(panel, scores);
  if (problem_.alibi_slopes.present()) ops_.add_alibi(panel, scores);
}

void Scoring::fill_hidden(const Panel& panel, ScoreTile tile, float value) const {
  if (leaves_some_range(panel, tile.keys)) ops_.fill_hidden(panel, tile, value);
  mask_.fill_hidden(panel, tile, value);
}

void Scoring::apply_dropout(const Panel& panel, ScoreTile tile) const {
  const float share = problem_.dropout;
  if (share > 0) ops_.drop(panel, tile, dropout_threshold(share), 1 / (1 - share));
}

bool Scoring::hides_some(const Panel& panel, Range keys) const {
  return leaves_some_range(panel, keys) || mask_.hides_some();
}

bool Scoring::sees(const Panel& panel, int row, int key) const {
  return Range{panel.key_begin[row], panel.key_end[row]}.contains(key) && !mask_.hides(row, key);
}

void Scoring::sum_over_keys(const Panel& panel, ScoreTile weights, Matrix by_key, int dim,
                            const PerRow<float>& old_weights, Matrix by_row) const {
  const Range keys = weights.keys;
  const Product product = {.left = weights.data,
                           .left_row_stride = 1,
                           .left_depth_stride = kPanelRows,
                           .right = by_key,
                           .result = by_row,
                           .rows = panel.rows,
                           .columns = dim,
                           .depth = keys.size(),
                           .old_weights = old_weights.data()};
  if (!hides_some(panel, keys) || ops_.all_finite(by_key, keys.size(), dim)) return ops_.multiply(product);
  multiply_counted_terms(ops_, product, [&](int row, int key) { return sees(panel, row, keys.begin + key); });
}

void Scoring::sum_over_rows(const Panel& panel, ScoreTile weights, Matrix by_row, int dim, Matrix by_key) const {
  const Range keys = weights.keys;
  const Product product = {.left = weights.data,
                           .left_row_stride = kPanelRows,
                           .left_depth_stride = 1,
                           .right = by_row,
                           .result = by_key,
                           .rows = keys.size(),
                           .columns = dim,
                           .depth = panel.rows,
                           .old_weights = kOnes<kTileKeys>.data()};
  if (!hides_some(panel, keys) || ops_.all_finite(by_row, panel.rows, dim)) return ops_.multiply(product);
  multiply_counted_terms(ops_, product, [&](int key, int row) { return sees(panel, row, keys.begin + key); });
}

}  // namespace onchip::cpu
