// Float32 copies of the rows and keys that a thread is working on.
#pragma once

#include "cpu/buffer.hpp"
#include "cpu/sequences.hpp"

namespace onchip::cpu {

// A tile of K or V.
class KeyOperand {
 public:
  KeyOperand(const TileOps& ops, const View& tensor, int dim);

  void load(const Work& work, Range keys);
  [[nodiscard]] Matrix from_key(int key) const { return matrix_.from_row(key - first_key_); }

 private:
  const TileOps& ops_;
  const View& tensor_;
  int dim_;
  MatrixBuffer copy_;
  Matrix matrix_;
  int first_key_ = 0;
};

// A block of Q or of the output's gradient: row by row, and again panel by panel with a row in each lane.
class RowOperand {
 public:
  // For dot() alone it is enough to keep the last panel row by row, as no other can be too small to transpose.
  enum class Use { kDotOnly, kDotAndPanels };

  RowOperand(const TileOps& ops, const View& tensor, int dim, int max_rows, Use use);

  void load(const Work& work);
  [[nodiscard]] Matrix panel(int index) const { return rows_.from_row(index * panel_step_); }
  // tile[key][row] = factor * keys[key] . this[row], for the rows of one panel.
  void dot(int panel_index, const KeyOperand& keys, float factor, ScoreTile tile) const;

 private:
  [[nodiscard]] int rows_in(int panel_index) const { return lesser(row_count_ - panel_index * kPanelRows, kPanelRows); }
  [[nodiscard]] bool fills_lanes(int panel_index) const { return rows_in(panel_index) * 4 > ops_.lanes; }
  [[nodiscard]] float* transposed(int panel_index) const {
    return transposed_.data() + panel_index * kPanelRows * round_up(dim_, kMaxLanes);
  }

  const TileOps& ops_;
  const View& tensor_;
  int dim_;
  int panel_step_;
  int row_count_ = 0;
  MatrixBuffer rows_;
  Buffer transposed_;
};

}  // namespace onchip::cpu
