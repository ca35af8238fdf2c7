// Reads small tensors of either device on the host, for the checks of their contents.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "core/environment.hpp"
#include "gpu/runtime.hpp"
#include "onchip/onchip.h"

namespace onchip::api {

// Rows and columns of int32 or float32.
struct Table {
  const int32_t* data = nullptr;
  int rows = 0;
  int columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  template <typename T = int>
  [[nodiscard]] T at(int row, int column = 0) const {
    T value;
    std::memcpy(&value, data + row * row_stride + column * column_stride, sizeof value);
    return value;
  }
};

class HostReader {
 public:
  HostReader(int device, void* stream)
      : device_(device), stream_(stream), reads_(device == ONCHIP_CPU || environment_flag("ONCHIP_CHECK")) {}

  // The result lives as long as the reader, and may be used only if reads() is still true afterwards.
  Table read(const Table& table) {
    if (!reads_ || device_ == ONCHIP_CPU || table.rows == 0 || table.columns == 0) return table;
    const cuda::DeviceScope scope(device_);
    const int64_t count = int64_t{table.rows} * table.columns;
    int32_t* copy = copies_.emplace_back(count).data();
    int64_t run = table.columns == 1 || table.column_stride == 1 ? table.columns : 1;
    if (run == table.columns && table.row_stride == table.columns) run = count;
    for (int64_t i = 0; reads_ && i < count; i += run) {
      const int32_t* from = table.data + i / table.columns * table.row_stride + i % table.columns * table.column_stride;
      reads_ = cuda::copy_to_host(copy + i, from, run * sizeof(int32_t), stream_);
    }
    return {copy, table.rows, table.columns, table.columns, 1};
  }

  // On a GPU this needs ONCHIP_CHECK, and turns false once a read finds that the stream is being captured.
  [[nodiscard]] bool reads() const { return reads_; }

 private:
  int device_;
  void* stream_;
  bool reads_;
  std::vector<std::vector<int32_t>> copies_;
};

}  // namespace onchip::api
