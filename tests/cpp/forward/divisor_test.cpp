#include "common/divisor.h"

#include <gtest/gtest.h>

#include "support/plan_random.hpp"

namespace onchip::plan_test {
namespace {

// The multiplier's error grows with the dividend, and shows first just below a multiple.
void check(int value, Random& random) {
  const Divisor divisor(value);
  ASSERT_EQ(divisor.value(), value);
  const int last_multiple = INT32_MAX / value * value;
  for (const int x :
       {0, 1, value - 1, value, random.between(0, INT32_MAX), last_multiple - 1, last_multiple, INT32_MAX}) {
    ASSERT_EQ(divisor.floor(x), x / value) << x << " / " << value;
    ASSERT_EQ(divisor.remainder(x), x % value) << x << " % " << value;
    if (x > INT32_MAX - value) continue;
    ASSERT_EQ(divisor.ceil(x), x / value + (x % value != 0)) << x << " / " << value;
  }
}

TEST(Divisor, IsExactForEverySmallValue) {
  Random random(1);
  for (int value = 1; value <= 70'000; ++value) ASSERT_NO_FATAL_FAILURE(check(value, random));
}

TEST(Divisor, IsExactForLargeValues) {
  Random random(2);
  for (int bits = 16; bits <= 30; ++bits) {
    for (const int step : {-1, 0, 1}) ASSERT_NO_FATAL_FAILURE(check((1 << bits) + step, random));
    for (int i = 0; i < 2000; ++i)
      ASSERT_NO_FATAL_FAILURE(check((1 << bits) + random.between(0, (1 << bits) - 1), random));
  }
  check(INT32_MAX, random);
}

}  // namespace
}  // namespace onchip::plan_test
