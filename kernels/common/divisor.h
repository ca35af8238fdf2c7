#pragma once

#include "common/portable.h"

namespace onchip {

// Takes only numbers that are not negative, because unsigned division is the shorter routine on a GPU.
ONCHIP_CONSTEXPR int quotient(int x, int y) { return static_cast<int>(static_cast<u32>(x) / static_cast<u32>(y)); }

// Divides by a number known before the launch with a multiplication: a GPU has no instruction for division, and the
// scheduler's latency is the time of its longest chain. Exact for dividends from 0 to 2^31 - 1.
class Divisor {
 public:
  ONCHIP_CONSTEXPR Divisor() : Divisor(1) {}
  ONCHIP_CONSTEXPR explicit Divisor(int value) : value_(value) {
    while ((u64{1} << (shift_ - 31)) < static_cast<u64>(value)) ++shift_;
    multiplier_ = static_cast<u32>(ceil_div<u64>(u64{1} << shift_, value));
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int value() const { return value_; }
  [[nodiscard]] ONCHIP_CONSTEXPR int floor(int x) const {
    return static_cast<int>(u64{static_cast<u32>(x)} * multiplier_ >> shift_);
  }
  [[nodiscard]] ONCHIP_CONSTEXPR int ceil(int x) const { return floor(x + value_ - 1); }
  [[nodiscard]] ONCHIP_CONSTEXPR int remainder(int x) const { return x - floor(x) * value_; }

 private:
  int value_;
  u32 multiplier_ = 0;
  u32 shift_ = 31;
};

}  // namespace onchip
