// Valid calls on CPU memory, for tests to spoil one argument at a time.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "onchip/onchip.hpp"

namespace onchip::test {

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

  template <typename T>
  onchip_tensor filled(std::initializer_list<int64_t> shape, std::initializer_list<T> values) {
    const onchip_tensor result = zeros(shape, std::is_integral_v<T> ? ONCHIP_INT32 : ONCHIP_FLOAT32);
    std::copy(values.begin(), values.end(), static_cast<T*>(result.data));
    return result;
  }

  onchip_tensor offsets(std::initializer_list<int32_t> values) {
    return filled({static_cast<int64_t>(values.size())}, values);
  }

  static void shift(onchip_tensor& shifted, int bytes) { shifted.data = static_cast<char*>(shifted.data) + bytes; }

  virtual onchip_status run() { return onchip_attention(&args_, nullptr, 0, nullptr); }

  // Runs the call with one field changed.
  template <typename Field, typename Value>
  onchip_status run_with(Field& field, Value value) {
    const Field old = field;
    field = value;
    const onchip_status status = run();
    field = old;
    return status;
  }

  AttentionArgs args_;

 private:
  std::vector<std::vector<int64_t>> buffers_;
};

// Two sequences of 7 and 5 tokens, of which 3 are new, in 4 pages of 4.
class WithValidCache : public WithValidCall {
 protected:
  WithValidCache() {
    args_.k = zeros({4, 4, 2, 8});
    args_.v = zeros({4, 4, 2, 16});
    paged_.page_table = filled({2, 3}, {3, 0, -1, 1, 2, 99});
    paged_.kv_lens = offsets({7, 5});
  }

  void move_cache_to_gpu(int device = 0) {
    move_to_gpu(device);
    for (onchip_tensor* moved : {&paged_.page_table, &paged_.kv_lens, &paged_.k_scale, &paged_.v_scale}) {
      moved->device = device;
    }
  }

  onchip_status run() override { return onchip_paged_attention(&paged_, nullptr, 0, nullptr); }

  PagedArgs paged_{args_};
};

}  // namespace onchip::test
