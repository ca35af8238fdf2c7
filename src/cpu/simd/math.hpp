// exp and tanh on vectors. The standard library's go lane by lane.
#pragma once

#include "cpu/simd/vector.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

// exp(x) = power_of_two * (1 + excess)
struct SplitExponential {
  Floats power_of_two;
  Floats excess;
};

// For x in [-88, 89]; at those ends the power is 0 and infinity.
ONCHIP_INLINE SplitExponential split_exponential(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer in the low bits, and 127 more makes that a biased exponent.
  constexpr float kRounder = 12582912.0F + 127.0F;
  const Floats rounded = x * kLog2e + kRounder;
  const Floats fraction = x * kLog2e - (rounded - kRounder);
  // A least-squares fit of (2^f - 1) / f on [-1/2, 1/2], with a relative error of 2e-8.
  Floats series = fraction * 0.000153952526F + 0.00133907003F;
  series = series * fraction + 0.00961826276F;
  series = series * fraction + 0.055503577F;
  series = series * fraction + 0.240226492F;
  series = series * fraction + kLn2;
  return {std::bit_cast<Floats>(std::bit_cast<Ints>(rounded) << 23), series * fraction};
}

// For x up to 89. Exact at 0 and at -inf.
ONCHIP_INLINE Floats exponential(Floats x) {
  const SplitExponential split = split_exponential(at_least(x, -88.0F));
  return split.power_of_two * (split.excess + 1.0F);
}

// By way of exp(2x) - 1, which keeps the relative error small near 0, where a large softcap puts every score.
ONCHIP_INLINE Floats hyperbolic_tangent(Floats x) {
  const SplitExponential split = split_exponential(at_most(at_least(x + x, -20.0F), 20.0F));
  const Floats less_one = split.power_of_two * split.excess + (split.power_of_two - 1.0F);
  return less_one / (less_one + 2.0F);
}

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
