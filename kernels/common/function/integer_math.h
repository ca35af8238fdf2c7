// The integer operations of functions, as onchip.h defines them. None is undefined for any operands.
#pragma once

#include "common/portable.h"

namespace onchip {

ONCHIP_CONSTEXPR i64 wrapping_add(i64 a, i64 b) { return static_cast<i64>(static_cast<u64>(a) + b); }
ONCHIP_CONSTEXPR i64 wrapping_subtract(i64 a, i64 b) { return static_cast<i64>(static_cast<u64>(a) - b); }
ONCHIP_CONSTEXPR i64 wrapping_multiply(i64 a, i64 b) { return static_cast<i64>(static_cast<u64>(a) * b); }

ONCHIP_CONSTEXPR i64 floor_quotient(i64 a, i64 b) {
  if (b == 0 || b == -1) return wrapping_multiply(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

ONCHIP_CONSTEXPR i64 floor_remainder(i64 a, i64 b, i64 quotient) {
  return b == 0 ? 0 : wrapping_subtract(a, wrapping_multiply(quotient, b));
}

ONCHIP_CONSTEXPR i64 shifted_left(i64 a, i64 bits) {
  return static_cast<u64>(bits) < 64 ? static_cast<i64>(static_cast<u64>(a) << (bits & 63)) : 0;
}

ONCHIP_CONSTEXPR i64 shifted_right(i64 a, i64 bits) { return a >> min<u64>(bits, 63); }

ONCHIP_CONSTEXPR i64 integer_power(i64 base, i64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  i64 power = 1;
  for (u64 bits = exponent < 0 ? exponent & 1 : exponent; bits != 0; bits >>= 1) {
    if ((bits & 1) != 0) power = wrapping_multiply(power, base);
    base = wrapping_multiply(base, base);
  }
  return power;
}

ONCHIP_CONSTEXPR i64 saturated(float value) {
  constexpr i64 kMost = ~u64{0} >> 1;
  if (value >= 0x1p63F) return kMost;
  if (value >= -0x1p63F) return static_cast<i64>(value);
  return value < 0 ? -kMost - 1 : 0;
}

}  // namespace onchip
