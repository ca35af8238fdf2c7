#include "cpu/operands.hpp"

namespace onchip::cpu {

KeyOperand::KeyOperand(const TileOps& ops, const View& tensor, int dim)
    : ops_(ops), tensor_(tensor), dim_(dim), copy_(kTileKeys, dim) {}

void KeyOperand::load(const Work& work, Range keys) {
  // Float32 is copied too: a tensor's rows often lie a power of two apart, where they evict each other from the cache.
  matrix_ = copy_.from_row(0);
  first_key_ = keys.begin;
  ops_.load(rows_at(tensor_, work.key_index(keys.begin)), keys.size(), dim_, matrix_);
}

RowOperand::RowOperand(const TileOps& ops, const View& tensor, int dim, int max_rows)
    : ops_(ops),
      tensor_(tensor),
      dim_(dim),
      rows_(max_rows, dim),
      transposed_(round_up(max_rows, kPanelRows) * round_up(dim, kMaxLanes)) {}

void RowOperand::load(const Work& work) {
  row_count_ = static_cast<int>(work.rows);
  // The rows of one query head are evenly spaced on both sides.
  for (int first = 0; first < lesser(work.group, row_count_); ++first) {
    const Matrix target = rows_.from_row(first);
    ops_.load(rows_at(tensor_, work.query_index(first)), (row_count_ - first - 1) / work.group + 1, dim_,
              {target.data, target.stride * work.group});
  }
  for (int index = 0; index * kPanelRows < row_count_; ++index) {
    if (fills_lanes(index)) ops_.transpose(panel(index), rows_in(index), dim_, transposed(index));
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
