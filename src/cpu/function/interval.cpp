#include "cpu/function/interval.hpp"

#include <bit>

#include "cpu/function/integer_math.hpp"
#include "onchip/onchip.h"

namespace onchip::cpu {
namespace {

// For an operation that is monotonic in each operand while the other is fixed. It returns whether it overflowed.
template <typename Operation>
Interval from_corners(Interval a, Interval b, Operation overflows) {
  Interval all = kNoInteger;
  for (const i64 left : {a.least, a.most}) {
    for (const i64 right : {b.least, b.most}) {
      i64 corner = 0;
      if (overflows(left, right, &corner)) return kAnyInteger;
      all = all.joined({corner, corner});
    }
  }
  return all;
}

Interval interval_of_product(Interval a, Interval b) {
  return from_corners(a, b, [](i64 x, i64 y, i64* result) { return __builtin_mul_overflow(x, y, result); });
}

Interval interval_of_quotient(Interval a, Interval b) {
  if (b.contains(0) || a.least == kAnyInteger.least) return kAnyInteger;
  return from_corners(a, b, [](i64 x, i64 y, i64* result) {
    *result = floor_quotient(x, y);
    return false;
  });
}

Interval interval_of_remainder(Interval a, Interval b) {
  if (const Interval quotient = interval_of_quotient(a, b); b.is_point() && quotient.is_point()) {
    return {floor_remainder(a.least, b.least, quotient.least), floor_remainder(a.most, b.least, quotient.least)};
  }
  return {min<i64>(b.least, -1) + 1, max<i64>(b.most, 1) - 1};
}

Interval interval_of_bits(int op, Interval a, Interval b) {
  if (a.is_point() && b.is_point()) {
    const i64 bits = op == ONCHIP_OP_AND  ? a.least & b.least
                     : op == ONCHIP_OP_OR ? a.least | b.least
                                          : a.least ^ b.least;
    return {bits, bits};
  }
  if (a.least < 0 || b.least < 0) return kAnyInteger;
  if (op == ONCHIP_OP_AND) return {0, min(a.most, b.most)};
  const auto all_bits = static_cast<i64>((u64{1} << std::bit_width(static_cast<u64>(a.most | b.most))) - 1);
  return {op == ONCHIP_OP_OR ? max(a.least, b.least) : 0, all_bits};
}

Interval interval_of_shift(int op, Interval a, Interval bits) {
  if (bits.least < 0 || bits.most > 62) return kAnyInteger;
  const Interval factor = {i64{1} << bits.least, i64{1} << bits.most};
  return op == ONCHIP_OP_SHIFT_LEFT ? interval_of_product(a, factor) : interval_of_quotient(a, factor);
}

Interval interval_of_absolute(Interval a) {
  if (a.least == kAnyInteger.least) return kAnyInteger;
  return {max<i64>(max(a.least, -a.most), 0), max(-a.least, a.most)};
}

Interval truth(bool surely, bool possibly) { return {surely ? 1 : 0, possibly ? 1 : 0}; }

}  // namespace

Interval interval_of(int op, int type, Interval a, Interval b, Interval c) {
  const bool is_bool = type == ONCHIP_VALUE_BOOL;
  switch (op) {
    case ONCHIP_OP_CAST:
      return is_bool ? truth(!a.contains(0), a.least != 0 || a.most != 0) : a;
    case ONCHIP_OP_WHERE:
      if (a.is_point()) return a.least != 0 ? b : c;
      return b.joined(c);
    case ONCHIP_OP_LESS:
      return truth(a.most < b.least, a.least < b.most);
    case ONCHIP_OP_LESS_EQUAL:
      return truth(a.most <= b.least, a.least <= b.most);
    case ONCHIP_OP_EQUAL:
      return truth(a.joined(b).is_point(), a.least <= b.most && b.least <= a.most);
    case ONCHIP_OP_NOT:
      return is_bool ? Interval{1 - a.most, 1 - a.least} : Interval{~a.most, ~a.least};
    case ONCHIP_OP_AND:
    case ONCHIP_OP_OR:
    case ONCHIP_OP_XOR:
      return interval_of_bits(op, a, b);
    case ONCHIP_OP_ABS:
      return interval_of_absolute(a);
    case ONCHIP_OP_ADD:
      return from_corners(a, b, [](i64 x, i64 y, i64* result) { return __builtin_add_overflow(x, y, result); });
    case ONCHIP_OP_SUBTRACT:
      return from_corners(a, b, [](i64 x, i64 y, i64* result) { return __builtin_sub_overflow(x, y, result); });
    case ONCHIP_OP_MULTIPLY:
      return interval_of_product(a, b);
    case ONCHIP_OP_MINIMUM:
      return {min(a.least, b.least), min(a.most, b.most)};
    case ONCHIP_OP_MAXIMUM:
      return {max(a.least, b.least), max(a.most, b.most)};
    case ONCHIP_OP_POWER:
      if (!a.is_point() || !b.is_point()) return kAnyInteger;
      return {integer_power(a.least, b.least), integer_power(a.least, b.least)};
    case ONCHIP_OP_FLOOR_DIVIDE:
      return interval_of_quotient(a, b);
    case ONCHIP_OP_REMAINDER:
      return interval_of_remainder(a, b);
    case ONCHIP_OP_SHIFT_LEFT:
    case ONCHIP_OP_SHIFT_RIGHT:
      return interval_of_shift(op, a, b);
    default:
      return is_bool ? kAnyBool : kAnyInteger;
  }
}

}  // namespace onchip::cpu
