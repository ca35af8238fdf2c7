#include "cpu/operands.hpp"

namespace onchip::cpu {
namespace {

constexpr int kMaxRowsWithoutCopy = 2;

}  // namespace

KeyOperand::KeyOperand(const TileOps& ops, const RowSource& source)
    : ops_(ops), source_(source), copy_(kTileKeys, source.dim()) {}

void KeyOperand::load(const Work& work, Range keys) {
  const View& tensor = source_.tensor();
  const RowIndex first = work.key_index(keys.begin);
  first_key_ = keys.begin;
  matrix_ = copy_.from_row(0);
  if (work.listed != nullptr) {
    for (int key = keys.begin; key < keys.end; ++key) {
      source_.read(ops_, work.sequence, work.key_index(key), 1, from_key(key));
    }
    return;
  }
  // A copy is aligned, and its rows do not evict each other from the cache. That pays unless few rows will read it.
  const bool dense = tensor.dtype == ONCHIP_FLOAT32 && tensor.dim_stride == 1 && tensor.token_stride == source_.dim();
  if (dense && source_.dim() % ops_.lanes == 0 && work.rows <= kMaxRowsWithoutCopy) {
    matrix_ = {&float_at(tensor, first), tensor.token_stride};
    return;
  }
  source_.read(ops_, work.sequence, first, keys.size(), matrix_);
}

RowOperand::RowOperand(const TileOps& ops, const RowSource& source, int max_rows, Use use)
    : ops_(ops),
      source_(source),
      dim_(source.dim()),
      panel_step_(use == Use::kDotOnly ? 0 : kPanelRows),
      rows_(use == Use::kDotOnly ? kPanelRows : max_rows, dim_),
      transposed_(round_up(max_rows, kPanelRows) * round_up(dim_, kMaxLanes)) {}

void RowOperand::load(const Work& work) {
  row_count_ = static_cast<int>(work.rows);
  for (int index = 0; index * kPanelRows < row_count_; ++index) {
    const int rows = rows_in(index);
    // The rows of one query head are evenly spaced on both sides.
    for (int first = 0; first < min(work.group, rows); ++first) {
      const Matrix target = panel(index).from_row(first);
      source_.read(ops_, work.sequence, work.query_index(index * kPanelRows + first),
                   (rows - first - 1) / work.group + 1, {target.data, target.stride * work.group});
    }
    if (fills_lanes(index)) ops_.transpose(panel(index), rows, dim_, transposed(index));
  }
}

void RowOperand::gather(Matrix from, std::span<const int> rows) {
  const int count = static_cast<int>(rows.size());
  for (int row = 0; row < count; ++row) std::copy_n(from.row(rows[row]), round_up(dim_, ops_.lanes), rows_.row(row));
  ops_.transpose(panel(0), count, dim_, transposed(0));
  row_count_ = round_up(count, ops_.lanes);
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
