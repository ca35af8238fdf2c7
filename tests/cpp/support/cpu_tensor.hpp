// Tensors for the tests of the CPU backend, with conversions that share nothing with the library's.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "core/problem.hpp"

namespace onchip::cpu_test {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

inline int fraction_bits(int dtype) { return dtype == ONCHIP_FLOAT16 ? 10 : dtype == ONCHIP_BFLOAT16 ? 7 : 23; }

inline double decode_16_bits(int dtype, int bits) {
  const int one = 1 << fraction_bits(dtype);
  const int top_exponent = 0x7FFF / one;
  const int exponent = (bits & 0x7FFF) / one;
  const int fraction = bits % one;
  const double sign = bits >= 0x8000 ? -1 : 1;
  if (exponent == top_exponent) return fraction == 0 ? sign * kInf : kNan;
  return sign * std::ldexp(exponent == 0 ? 2 * fraction : one + fraction, exponent - top_exponent / 2) / one;
}

// Rounds to nearest even.
inline uint16_t encode_16_bits(int dtype, double value) {
  if (std::isnan(value)) return 0x7FFF;
  const int one = 1 << fraction_bits(dtype);
  const int top_exponent = 0x7FFF / one;
  const int bias = top_exponent / 2;
  const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias);
  const double bits = (exponent + bias - 1) * one + std::nearbyint(std::ldexp(std::abs(value), -exponent) * one);
  return static_cast<int>(std::min<double>(bits, top_exponent * one)) + (std::signbit(value) ? 0x8000 : 0);
}

inline double decode_e4m3(int code) {
  const int exponent = code / 8 % 16;
  if (code % 128 == 127) return kNan;
  return (code < 128 ? 1 : -1) * std::ldexp(exponent == 0 ? code % 8 * 2 : 8 + code % 8, exponent - 10);
}

using Index = std::array<int, 4>;  // batch, token, head, dim

enum class Layout { kDense, kHeadsFirst, kPadded, kReversedWithGaps };

// Starts as NaN, gaps included.
class Tensor {
 public:
  Tensor() = default;

  explicit Tensor(Index shape, int dtype = ONCHIP_FLOAT32, Layout layout = Layout::kDense)
      : shape_(shape), dtype_(dtype) {
    const bool reversed = layout == Layout::kReversedWithGaps;
    int64_t size = reversed ? 2 : 1;
    for (const int side : layout == Layout::kHeadsFirst ? Index{3, 1, 2, 0} : Index{3, 2, 1, 0}) {
      strides_[side] = shape[side] == 1 ? 0 : reversed ? -size : size;
      size *= shape[side] + (layout == Layout::kPadded ? 1 : 0);
    }
    origin_ = reversed && size > 0 ? size - 1 : 0;
    bytes_.assign(size * element_bytes(dtype), 0xFF);
  }

  [[nodiscard]] const Index& shape() const { return shape_; }
  [[nodiscard]] int dtype() const { return dtype_; }
  [[nodiscard]] const std::vector<uint8_t>& bytes() const { return bytes_; }

  View view() { return {bytes_.data() + offset({}), dtype_, strides_[0], strides_[1], strides_[2], strides_[3]}; }

  // Makes every index on that side name the same elements.
  void expand(int side) { strides_[side] = 0; }

  [[nodiscard]] double get(Index index) const {
    if (dtype_ != ONCHIP_FLOAT32) return decode_16_bits(dtype_, read<uint16_t>(index));
    return read<float>(index);
  }

  void set(Index index, double value) {
    if (dtype_ != ONCHIP_FLOAT32) return write(index, encode_16_bits(dtype_, value));
    write(index, static_cast<float>(value));
  }

  template <typename Visit>
  void for_each(Visit visit) const {
    for (int batch = 0; batch < shape_[0]; ++batch) {
      for (int token = 0; token < shape_[1]; ++token) {
        for (int head = 0; head < shape_[2]; ++head) {
          for (int at = 0; at < shape_[3]; ++at) visit(Index{batch, token, head, at});
        }
      }
    }
  }

  void fill_tokens(Range tokens, double value) {
    for_each([&](Index index) {
      if (tokens.contains(index[1])) set(index, value);
    });
  }

  void fill(double value) { fill_tokens({0, shape_[1]}, value); }

  void randomise(std::mt19937& random, double low = -2, double high = 2) {
    for_each([&](Index index) { set(index, low + (high - low) * std::ldexp(random(), -32)); });
  }

 private:
  [[nodiscard]] int64_t offset(Index index) const {
    int64_t elements = origin_;
    for (int side = 0; side < 4; ++side) elements += index[side] * strides_[side];
    return elements * element_bytes(dtype_);
  }

  template <typename Stored>
  [[nodiscard]] Stored read(Index index) const {
    Stored stored;
    std::memcpy(&stored, &bytes_[offset(index)], sizeof stored);
    return stored;
  }

  template <typename Stored>
  void write(Index index, Stored stored) {
    std::memcpy(&bytes_[offset(index)], &stored, sizeof stored);
  }

  Index shape_ = {};
  int dtype_ = 0;
  std::array<int64_t, 4> strides_ = {};
  int64_t origin_ = 0;
  std::vector<uint8_t> bytes_;
};

// Float64 results, which start as 0.
class Expected {
 public:
  explicit Expected(Index shape) : shape_(shape), values_(size_t{1} * shape[0] * shape[1] * shape[2] * shape[3]) {}

  double& operator[](Index index) { return values_[offset(index)]; }
  double operator[](Index index) const { return values_[offset(index)]; }

 private:
  [[nodiscard]] size_t offset(Index index) const {
    return ((size_t{1} * index[0] * shape_[1] + index[1]) * shape_[2] + index[2]) * shape_[3] + index[3];
  }

  Index shape_;
  std::vector<double> values_;
};

// Within `tolerance` times (1 + magnitude), plus one rounding to the tensor's type. NaN and infinity must match.
inline testing::AssertionResult is_close(const Tensor& actual, const Expected& expected, double tolerance) {
  testing::AssertionResult result = testing::AssertionSuccess();
  const double rounding = std::ldexp(0.5, -fraction_bits(actual.dtype()));
  actual.for_each([&](Index index) {
    const double got = actual.get(index);
    const double wanted = expected[index];
    const double allowed = tolerance + (tolerance + rounding) * std::abs(wanted);
    const bool same = got == wanted || (std::isnan(got) && std::isnan(wanted));
    if (!result || same || (std::isfinite(wanted) && std::abs(got - wanted) <= allowed)) return;
    result = testing::AssertionFailure() << got << " instead of " << wanted << " at " << testing::PrintToString(index);
  });
  return result;
}

}  // namespace onchip::cpu_test
