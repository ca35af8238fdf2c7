#pragma once

#include "cpu/buffer.hpp"
#include "cpu/tensors.hpp"

namespace onchip::cpu {

// Float32 sums for some rows of one gradient.
class GradientSums {
 public:
  GradientSums(const View& tensor, int dim) : tensor_(tensor), dim_(dim), sums_(0, dim) {}

  // Wants nothing unless the task asks for this gradient and the caller gave a tensor for it.
  void start(bool asked, int64_t rows) {
    wanted_ = asked && tensor_.present();
    rows_ = wanted_ ? rows : 0;
    if (rows_ > capacity_) {
      sums_ = MatrixBuffer(rows_, dim_);
      capacity_ = rows_;
    }
    sums_.zero(rows_);
  }

  [[nodiscard]] bool wanted() const { return wanted_; }
  [[nodiscard]] int dim() const { return dim_; }
  [[nodiscard]] Matrix from_row(int64_t row) const { return sums_.from_row(row); }

  template <typename IndexOfRow>
  void write(const TileOps& ops, float factor, bool accumulate, IndexOfRow index_of) const {
    for (int row = 0; row < rows_; ++row) {
      ops.store(sums_.row(row), factor, dim_, rows_at(tensor_, index_of(row)), accumulate);
    }
  }

 private:
  const View& tensor_;
  int dim_;
  MatrixBuffer sums_;
  int64_t capacity_ = 0;
  int64_t rows_ = 0;
  bool wanted_ = false;
};

}  // namespace onchip::cpu
