// Valid calls on CPU memory, for tests to spoil one argument at a time.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "onchip/onchip.hpp"

namespace onchip::testing {

inline ::testing::AssertionResult refused(onchip_status status, const std::string& words,
                                          onchip_status expected = ONCHIP_INVALID_ARGUMENT) {
  if (status == ONCHIP_OK) return ::testing::AssertionFailure() << "the call was accepted";
  const std::string message = onchip_last_error();
  if (status == expected && message.find(words) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "status " << status << ": " << message;
}

class WithValidCall : public ::testing::Test {
 protected:
  WithValidCall() {
    args_.q = zeros({2, 3, 4, 8});
    args_.k = zeros({2, 5, 2, 8});
    args_.v = zeros({2, 5, 2, 16});
    args_.out = zeros({2, 3, 4, 16});
    args_.lse = zeros({2, 4, 3}, ONCHIP_FLOAT32);
  }

  // Makes the call a packed one, of 6 queries and 10 keys.
  void pack(std::initializer_list<int32_t> queries, std::initializer_list<int32_t> keys) {
    args_.q = zeros({6, 4, 8});
    args_.k = zeros({10, 2, 8});
    args_.v = zeros({10, 2, 16});
    args_.out = zeros({6, 4, 16});
    args_.lse = zeros({4, 6}, ONCHIP_FLOAT32);
    args_.cu_seqlens_q = offsets(queries);
    args_.cu_seqlens_k = offsets(keys);
  }

  // Only in name: the memory stays on the host.
  void move_to_gpu(int device = 0) {
    for (onchip_tensor* moved :
         {&args_.q, &args_.k, &args_.v, &args_.out, &args_.lse, &args_.cu_seqlens_q, &args_.cu_seqlens_k}) {
      moved->device = device;
    }
  }

  // Aligned to 16 bytes, with room to be shifted or retyped.
  onchip_tensor zeros(std::initializer_list<int64_t> shape, onchip_dtype dtype = ONCHIP_BFLOAT16) {
    size_t count = 1;
    for (const int64_t size : shape) count *= size;
    return tensor(buffers_.emplace_back(count + 4).data(), dtype, shape);
  }

  onchip_tensor offsets(std::initializer_list<int32_t> values) {
    const onchip_tensor result = zeros({static_cast<int64_t>(values.size())}, ONCHIP_INT32);
    std::copy(values.begin(), values.end(), static_cast<int32_t*>(result.data));
    return result;
  }

  static void shift(onchip_tensor& shifted, int bytes) { shifted.data = static_cast<char*>(shifted.data) + bytes; }

  onchip_status run() { return onchip_attention(&args_, nullptr, 0, nullptr); }

  AttentionArgs args_;

 private:
  std::vector<std::vector<int64_t>> buffers_;
};

}  // namespace onchip::testing
