#include "cpu/operands.hpp"

namespace onchip::cpu {
namespace {

constexpr int kMaxRowsWithoutCopy = 2;

}  // namespace

KeyOperand::KeyOperand(const TileOps& ops, const View& tensor, int dim)
    : ops_(ops), tensor_(tensor), dim_(dim), copy_(kTileKeys, dim) {}

void KeyOperand::load(const Work& work, Range keys) {
  const TensorRows rows = rows_at(tensor_, work.key_index(keys.begin));
  first_key_ = keys.begin;
  // A copy is aligned, and its rows do not evict each other from the cache. That pays unless few rows will read it.
  const bool dense = rows.dtype == ONCHIP_FLOAT32 && rows.dim_stride == 1 && rows.row_stride == dim_;
  if (dense && dim_ % ops_.lanes == 0 && work.rows <= kMaxRowsWithoutCopy) {
    matrix_ = {static_cast<float*>(rows.data), rows.row_stride};
    return;
  }
  matrix_ = copy_.from_row(0);
  ops_.load(rows, keys.size(), dim_, matrix_);
}

RowOperand::RowOperand(const TileOps& ops, const View& tensor, int dim, int max_rows, Use use)
    : ops_(ops),
      tensor_(tensor),
      dim_(dim),
      panel_step_(use == Use::kDotOnly ? 0 : kPanelRows),
      rows_(use == Use::kDotOnly ? kPanelRows : max_rows, dim),
      transposed_(round_up(max_rows, kPanelRows) * round_up(dim, kMaxLanes)) {}

void RowOperand::load(const Work& work) {
  row_count_ = static_cast<int>(work.rows);
  for (int index = 0; index * kPanelRows < row_count_; ++index) {
    const int rows = rows_in(index);
    // The rows of one query head are evenly spaced on both sides.
    for (int first = 0; first < lesser(work.group, rows); ++first) {
      const Matrix target = panel(index).from_row(first);
      ops_.load(rows_at(tensor_, work.query_index(index * kPanelRows + first)), (rows - first - 1) / work.group + 1,
                dim_, {target.data, target.stride * work.group});
    }
    if (fills_lanes(index)) ops_.transpose(panel(index), rows, dim_, transposed(index));
  }
}

void RowOperand::dot(int panel_index, const KeyOperand& keys, float factor, ScoreTile tile) const {
  const Matrix key_rows = keys.from_key(tile.keys.begin);
  if (!fills_lanes(panel_index)) {
    return ops_.dot_rows(key_rows, panel(panel_index), rows_in(panel_index), dim_, factor, tile);
  }
  ops_.multiply({.left = key_rows.data,
                 .left_row_stride = key_rows.stride,
                 .left_depth_stride = 1,
                 .right = {transposed(panel_index), kPanelRows},
                 .result = {tile.data, kPanelRows},
                 .rows = tile.keys.size(),
                 .columns = rows_in(panel_index),
                 .depth = dim_,
                 .factor = factor});
}

}  // namespace onchip::cpu
