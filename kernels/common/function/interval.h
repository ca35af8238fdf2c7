// Interval arithmetic for the integer and bool operations of a function.
#pragma once

#include "common/function/integer_math.h"

namespace onchip {

// Both ends belong to it. A bool is 0 or 1.
struct alignas(16) Interval {
  static constexpr i64 kMost = ~u64{0} >> 1;

  i64 least;
  i64 most;

  static ONCHIP_CONSTEXPR Interval any_integer() { return {-kMost - 1, kMost}; }
  static ONCHIP_CONSTEXPR Interval any_bool() { return {0, 1}; }
  static ONCHIP_CONSTEXPR Interval none() { return {kMost, -kMost - 1}; }

  [[nodiscard]] ONCHIP_CONSTEXPR bool is_point() const { return least == most; }
  [[nodiscard]] ONCHIP_CONSTEXPR bool contains(i64 value) const { return least <= value && value <= most; }
  [[nodiscard]] ONCHIP_CONSTEXPR bool is_within(i64 size) const { return -size <= least && most <= size; }
  [[nodiscard]] ONCHIP_CONSTEXPR Interval joined(Interval other) const {
    return {min(least, other.least), max(most, other.most)};
  }
};

// The part of a tensor's side that an interval of indices reads.
struct IndexedPart {
  Interval inside;  // empty if all lie outside
  bool strays;      // some lie outside, and so read 0

  static ONCHIP_CONSTEXPR IndexedPart of(Interval indices, i64 size) {
    const Interval own = {max(indices.least, -size), min(indices.most, size - 1)};
    const bool strays = own.least != indices.least || own.most != indices.most;
    if (own.least >= 0 || own.least > own.most) return {own, strays};
    // A conditional expression within these braces crashes NVRTC.
    if (own.most < 0) return {{own.least + size, own.most + size}, strays};
    return {{0, size - 1}, strays};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR bool is_empty() const { return inside.least > inside.most; }
};

namespace interval {

// The members of onchip_op that have bounds, for code that cannot include the C header.
enum Op : u8 {
  kCast = 9,
  kWhere,
  kLess,
  kLessEqual,
  kEqual,
  kNot,
  kAnd,
  kOr,
  kXor,
  kAbs,
  kAdd,
  kSubtract,
  kMultiply,
  kMinimum,
  kMaximum,
  kPower,
  kFloorDivide,
  kRemainder,
  kShiftLeft,
  kShiftRight,
};

// The sum of two such numbers cannot overflow.
inline constexpr i64 kSafe = Interval::kMost / 2;

ONCHIP_CONSTEXPR i64 magnitude(Interval a) { return max(-a.least, a.most); }

// For an operation that is monotonic in each operand while the other is fixed.
template <typename Operation>
ONCHIP_CONSTEXPR Interval from_corners(Interval a, Interval b, Operation operation) {
  Interval all = Interval::none();
  for (int corner = 0; corner < 4; ++corner) {
    const i64 value = operation(corner < 2 ? a.least : a.most, corner % 2 == 0 ? b.least : b.most);
    all = all.joined({value, value});
  }
  return all;
}

ONCHIP_CONSTEXPR Interval of_sum(Interval a, Interval b, bool subtracts) {
  if (!a.joined(b).is_within(kSafe)) return Interval::any_integer();
  return subtracts ? Interval{a.least - b.most, a.most - b.least} : Interval{a.least + b.least, a.most + b.most};
}

ONCHIP_CONSTEXPR Interval of_product(Interval a, Interval b) {
  if (!a.joined(b).is_within(kSafe)) return Interval::any_integer();
  if (static_cast<float>(magnitude(a)) * static_cast<float>(magnitude(b)) > 0x1p62F) return Interval::any_integer();
  return from_corners(a, b, [](i64 x, i64 y) { return x * y; });
}

ONCHIP_CONSTEXPR Interval of_quotient(Interval a, Interval b) {
  if (!a.is_within(Interval::kMost)) return Interval::any_integer();
  if (b.contains(0)) return {-magnitude(a), magnitude(a)};
  return from_corners(a, b, [](i64 x, i64 y) { return floor_quotient(x, y); });
}

ONCHIP_CONSTEXPR Interval of_remainder(Interval a, Interval b) {
  if (const Interval quotient = of_quotient(a, b); b.is_point() && quotient.is_point()) {
    return {floor_remainder(a.least, b.least, quotient.least), floor_remainder(a.most, b.least, quotient.least)};
  }
  return {min<i64>(b.least, -1) + 1, max<i64>(b.most, 1) - 1};
}

// Sets every bit below the highest that is set.
ONCHIP_CONSTEXPR i64 smeared(i64 bits) {
  for (int shift = 1; shift < 64; shift *= 2) bits |= bits >> shift;
  return bits;
}

ONCHIP_CONSTEXPR Interval of_bits(int op, Interval a, Interval b) {
  if (a.is_point() && b.is_point()) {
    const i64 bits = op == kAnd ? a.least & b.least : op == kOr ? a.least | b.least : a.least ^ b.least;
    return {bits, bits};
  }
  const Interval both = a.joined(b);
  const i64 all_bits = smeared(max(both.most, ~both.least));
  if (both.least < 0) return {~all_bits, all_bits};
  if (op == kAnd) return {0, min(a.most, b.most)};
  return {op == kOr ? max(a.least, b.least) : 0, all_bits};
}

ONCHIP_CONSTEXPR Interval of_left_shift(Interval a, Interval bits) {
  if (bits.least < 0 || bits.most > 61) return Interval::any_integer();
  return of_product(a, {i64{1} << bits.least, i64{1} << bits.most});
}

ONCHIP_CONSTEXPR Interval of_right_shift(Interval a, Interval bits) {
  return from_corners(a, bits.least < 0 ? Interval{0, 63} : bits, [](i64 x, i64 y) { return shifted_right(x, y); });
}

ONCHIP_CONSTEXPR Interval of_absolute(Interval a) {
  if (!a.is_within(Interval::kMost)) return Interval::any_integer();
  return {max<i64>(max(a.least, -a.most), 0), magnitude(a)};
}

ONCHIP_CONSTEXPR Interval truth(bool surely, bool possibly) { return {surely ? 1 : 0, possibly ? 1 : 0}; }

}  // namespace interval

// Holds every result of an onchip_op on integers or bools within `a`, `b` and `c`, as far as it takes them.
ONCHIP_CONSTEXPR Interval interval_of(int op, bool gives_bool, Interval a, Interval b, Interval c) {
  using namespace interval;
  switch (op) {
    case kCast:
      return gives_bool ? truth(!a.contains(0), a.least != 0 || a.most != 0) : a;
    case kWhere:
      if (a.is_point()) return a.least != 0 ? b : c;
      return b.joined(c);
    case kLess:
      return truth(a.most < b.least, a.least < b.most);
    case kLessEqual:
      return truth(a.most <= b.least, a.least <= b.most);
    case kEqual:
      return truth(a.joined(b).is_point(), a.least <= b.most && b.least <= a.most);
    case kNot:
      return gives_bool ? Interval{1 - a.most, 1 - a.least} : Interval{~a.most, ~a.least};
    case kAnd:
    case kOr:
    case kXor:
      return of_bits(op, a, b);
    case kAbs:
      return of_absolute(a);
    case kAdd:
    case kSubtract:
      return of_sum(a, b, op == kSubtract);
    case kMultiply:
      return of_product(a, b);
    case kMinimum:
      return {min(a.least, b.least), min(a.most, b.most)};
    case kMaximum:
      return {max(a.least, b.least), max(a.most, b.most)};
    case kPower:
      if (!a.is_point() || !b.is_point()) return Interval::any_integer();
      return {integer_power(a.least, b.least), integer_power(a.least, b.least)};
    case kFloorDivide:
      return of_quotient(a, b);
    case kRemainder:
      return of_remainder(a, b);
    case kShiftLeft:
      return of_left_shift(a, b);
    case kShiftRight:
      return of_right_shift(a, b);
    default:
      return gives_bool ? Interval::any_bool() : Interval::any_integer();
  }
}

}  // namespace onchip
