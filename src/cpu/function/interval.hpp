// Interval arithmetic for the integer and bool operations of a function.
#pragma once

#include <limits>

#include "common/portable.h"

namespace onchip::cpu {

// Both ends belong to it. A bool is 0 or 1.
struct Interval {
  i64 least;
  i64 most;

  [[nodiscard]] bool is_point() const { return least == most; }
  [[nodiscard]] bool contains(i64 value) const { return least <= value && value <= most; }
  [[nodiscard]] Interval joined(Interval other) const { return {min(least, other.least), max(most, other.most)}; }
};

inline constexpr Interval kAnyInteger = {std::numeric_limits<i64>::min(), std::numeric_limits<i64>::max()};
inline constexpr Interval kAnyBool = {0, 1};
inline constexpr Interval kNoInteger = {kAnyInteger.most, kAnyInteger.least};

// Holds every result of an onchip_op on integers or bools within `a`, `b` and `c`, as far as it takes them.
Interval interval_of(int op, int type, Interval a, Interval b, Interval c);

}  // namespace onchip::cpu
