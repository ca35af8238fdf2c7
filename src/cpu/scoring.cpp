#include "cpu/scoring.hpp"

namespace onchip::cpu {
namespace {

u64 seed_of(const Attention& problem) {
  const View& tensor = problem.dropout_seed_tensor;
  return tensor.present() ? *static_cast<const uint64_t*>(tensor.data) : problem.dropout_seed;
}

bool hides_some(const Panel& panel, Range keys) {
  return keys.begin < panel.keys_of_all.begin || keys.end > panel.keys_of_all.end;
}

Range keys_of(const Panel& panel, int row) { return {panel.key_begin[row], panel.key_end[row]}; }

// One row of a sum, over part of its depth.
Product part_of(Product product, int row, Range depth) {
  product.left += row * product.left_row_stride + depth.begin * product.left_depth_stride;
  product.right = product.right.from_row(depth.begin);
  product.result = product.result.from_row(row);
  product.old_weights += row;
  product.rows = 1;
  product.depth = depth.size();
  return product;
}

}  // namespace

Scoring::Scoring(const Attention& problem, const TileOps& ops)
    : problem_(problem), ops_(ops), dropout_seed_(seed_of(problem)) {}

void Scoring::describe(const Work& rows, Panel& panel) const {
  const Sequence& sequence = rows.sequence;
  panel = {};
  panel.rows = static_cast<int>(rows.rows);
  panel.keys_of_any = visible_keys(problem_, rows);
  panel.keys_of_all = problem_.visibility.keys_of_all(rows.tokens(), sequence.lengths);
  for (int row = 0; row < panel.rows; ++row) {
    const RowIndex index = rows.query_index(row);
    const int token = index.token - sequence.first_query;
    const Range keys = problem_.visibility.keys_of(token, sequence.lengths);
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

void Scoring::modify(const Panel& panel, ScoreTile scores, float* cap_derivatives) const {
  if (problem_.softcap != 0) ops_.cap_scores(panel, scores, problem_.softcap, cap_derivatives);
  if (problem_.alibi_slopes.present()) ops_.add_alibi(panel, scores);
}

void Scoring::fill_hidden(const Panel& panel, ScoreTile tile, float value) const {
  if (hides_some(panel, tile.keys)) ops_.fill_hidden(panel, tile, value);
}

void Scoring::apply_dropout(const Panel& panel, ScoreTile tile) const {
  const float share = problem_.dropout;
  if (share > 0) ops_.drop(panel, tile, dropout_threshold(share), 1 / (1 - share));
}

// A hidden pair has weight 0, which does not cancel NaN or infinity. Where one of those is near, both sums go row by
// row and leave the hidden terms out; the other terms keep their order, and so the result keeps its bits.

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
  for (int row = 0; row < panel.rows; ++row) {
    const Range seen = intersect(keys_of(panel, row), keys);
    if (seen.size() > 0) ops_.multiply(part_of(product, row, {seen.begin - keys.begin, seen.end - keys.begin}));
  }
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
  for (int key = keys.begin; key < keys.end; ++key) {
    Range seeing = {0, panel.rows};
    while (seeing.size() > 0 && !keys_of(panel, seeing.begin).contains(key)) ++seeing.begin;
    while (seeing.size() > 0 && !keys_of(panel, seeing.end - 1).contains(key)) --seeing.end;
    if (seeing.size() > 0) ops_.multiply(part_of(product, key - keys.begin, seeing));
  }
}

}  // namespace onchip::cpu
