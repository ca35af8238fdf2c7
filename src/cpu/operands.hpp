// Float32 copies of the rows and keys that a thread is working on.
#pragma once

#include <functional>
#include <span>
#include <utility>

#include "cpu/buffer.hpp"
#include "cpu/sequences.hpp"

namespace onchip::cpu {

// Where the rows of an operand come from: a plain tensor, or a function for any other layout.
class RowSource {
 public:
  // Writes the row at `first` and those of the following tokens, which are all of one sequence.
  using Reader = std::function<void(const Sequence& sequence, RowIndex first, int count, Matrix to)>;

  RowSource(const View& tensor, int dim) : tensor_(tensor), dim_(dim) {}
  RowSource(Reader reader, int dim) : reader_(std::move(reader)), dim_(dim) {}

  [[nodiscard]] const View& tensor() const { return tensor_; }  // absent under a reader
  [[nodiscard]] int dim() const { return dim_; }

  void read(const TileOps& ops, const Sequence& sequence, RowIndex first, int count, Matrix to) const {
    if (reader_) return reader_(sequence, first, count, to);
    ops.load(rows_at(tensor_, first), count, dim_, to);
  }

 private:
  View tensor_;
  Reader reader_;
  int dim_;
};

// A tile of K or V.
class KeyOperand {
 public:
  KeyOperand(const TileOps& ops, const RowSource& source);

  void load(const Work& work, Range keys);
  [[nodiscard]] Matrix from_key(int key) const { return matrix_.from_row(key - first_key_); }

 private:
  const TileOps& ops_;
  RowSource source_;
  MatrixBuffer copy_;
  Matrix matrix_;
  int first_key_ = 0;
};

// A block of Q or of the output's gradient: row by row, and again panel by panel with a row in each lane.
class RowOperand {
 public:
  // For dot() alone it is enough to keep the last panel row by row, as no other can be too small to transpose.
  enum class Use { kDotOnly, kDotAndPanels };

  RowOperand(const TileOps& ops, const RowSource& source, int max_rows, Use use);

  void load(const Work& work);
  // Takes the given rows of a matrix as its only panel. A row's dot products do not depend on which others are there.
  void gather(Matrix from, std::span<const int> rows);
  [[nodiscard]] Matrix panel(int index) const { return rows_.from_row(index * panel_step_); }
  // tile[key][row] = factor * keys[key] . this[row], for the rows of one panel.
  void dot(int panel_index, const KeyOperand& keys, float factor, ScoreTile tile) const;

 private:
  [[nodiscard]] int rows_in(int panel_index) const { return min(row_count_ - panel_index * kPanelRows, kPanelRows); }
  [[nodiscard]] bool fills_lanes(int panel_index) const { return rows_in(panel_index) * 4 > ops_.lanes; }
  [[nodiscard]] float* transposed(int panel_index) const {
    return transposed_.data() + panel_index * kPanelRows * round_up(dim_, kMaxLanes);
  }

  const TileOps& ops_;
  RowSource source_;
  int dim_;
  int panel_step_;
  int row_count_ = 0;
  MatrixBuffer rows_;
  Buffer transposed_;
};

}  // namespace onchip::cpu
