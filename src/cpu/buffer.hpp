#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

// Uninitialised floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(int64_t count) : storage_(new float[count + kMaxLanes]) {}

  [[nodiscard]] float* data() const {
    const auto address = reinterpret_cast<uintptr_t>(storage_.get());
    return storage_.get() + (round_up(address, kMaxLanes * sizeof(float)) - address) / sizeof(float);
  }

 private:
  std::unique_ptr<float[]> storage_;
};

class MatrixBuffer {
 public:
  // An odd number of cache lines a row spreads a strip of columns over all sets of the cache.
  MatrixBuffer(int64_t rows, int dim) : stride_((ceil_div(dim, kMaxLanes) | 1) * kMaxLanes), buffer_(rows * stride_) {}

  [[nodiscard]] Matrix from_row(int64_t index) const { return {row(index), stride_}; }
  [[nodiscard]] float* row(int64_t index) const { return buffer_.data() + index * stride_; }
  void zero(int64_t rows) { std::fill_n(buffer_.data(), rows * stride_, 0.0F); }

 private:
  int64_t stride_;
  Buffer buffer_;
};

}  // namespace onchip::cpu
