// The operations of functions on each instruction set, and the bounds that let tiles be skipped.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "common/function/integer_math.h"
#include "core/function.hpp"
#include "cpu/backend.hpp"
#include "cpu/function/tensor_bounds.hpp"
#include "onchip/onchip.hpp"

namespace onchip::cpu {
namespace {

template <typename Value>
PerRow<Value> evaluated(const TileOps& ops, int op, PerRow<Value> left, PerRow<Value> right) {
  const int type = std::is_integral_v<Value> ? ONCHIP_VALUE_INTEGER : ONCHIP_VALUE_REAL;
  PerRow<Value> result{};
  ops.evaluate({op, type, type, {result.data()}, {{left.data()}, {right.data()}}}, {1, kPanelRows});
  return result;
}

Interval random_interval(std::mt19937_64& random) {
  constexpr i64 kCentres[] = {
      0, 0, 0, 60, 1 << 30, -(i64{1} << 40), Interval::any_integer().most, Interval::any_integer().least};
  const i64 centre = kCentres[random() % std::size(kCentres)];
  const i64 first = wrapping_add(centre, static_cast<i64>(random() % 17) - 8);
  const i64 second = wrapping_add(first, static_cast<i64>(random() % 2 * (random() % 12)));
  return {min(first, second), max(first, second)};
}

PerRow<i64> samples_of(Interval interval, std::mt19937_64& random) {
  PerRow<i64> samples;
  const u64 count = static_cast<u64>(interval.most) - interval.least + 1;
  for (i64& sample : samples) sample = static_cast<i64>(interval.least + (count == 0 ? random() : random() % count));
  return samples;
}

TEST(CpuFunctions, IntegersAgreeOnEveryInstructionSetAndLieInTheirIntervals) {
  std::mt19937_64 random(0);
  for (int op = ONCHIP_OP_NOT; op <= ONCHIP_OP_SHIFT_RIGHT; ++op) {
    for (int round = 0; round < 500; ++round) {
      const Interval a = random_interval(random), b = random_interval(random);
      const PerRow<i64> left = samples_of(a, random), right = samples_of(b, random);
      const PerRow<i64> results = evaluated(baseline::kTileOps, op, left, right);
      for (const TileOps* ops : supported_tile_ops()) {
        ASSERT_EQ(evaluated(*ops, op, left, right), results) << signature_of(op)->name << " on " << ops->name;
      }
      const Interval bound = interval_of(op, false, a, b, {});
      for (int lane = 0; lane < kPanelRows; ++lane) {
        ASSERT_TRUE(bound.contains(results[lane])) << signature_of(op)->name << ' ' << left[lane] << ' ' << right[lane];
      }
    }
  }
}

TEST(CpuFunctions, RealsAgreeOnEveryInstructionSet) {
  PerRow<float> left = {NAN, INFINITY, -INFINITY, 200, -200, 0}, right{};
  for (int lane = 6; lane < kPanelRows; ++lane) {
    left[lane] = 0.5F * (lane - 27);
    right[lane] = 0.75F * (lane % 7 - 3);
  }
  for (int op = ONCHIP_OP_ABS; op <= ONCHIP_OP_ERF; ++op) {
    if ((signature_of(op)->types & kReals) == 0) continue;
    const PerRow<float> expected = evaluated(baseline::kTileOps, op, left, right);
    for (const TileOps* ops : supported_tile_ops()) {
      const PerRow<float> actual = evaluated(*ops, op, left, right);
      for (int lane = 0; lane < kPanelRows; ++lane) {
        const float a = actual[lane], b = expected[lane];
        EXPECT_TRUE(a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= 2e-6F * std::abs(b))
            << signature_of(op)->name << " of " << left[lane] << " on " << ops->name << ": " << a << ", not " << b;
      }
    }
  }
}

TEST(CpuFunctions, TensorBoundsHoldEveryLoadAndAreExactInside) {
  constexpr i64 kRows = 3, kColumns = 2500;
  std::mt19937_64 random(0);
  std::vector<int> values(kRows * kColumns);
  for (size_t at = 0; at < values.size(); ++at) values[at] = static_cast<int>(1 + at / 7 + random() % 50);
  const onchip_tensor transposed = {values.data(), ONCHIP_INT32, ONCHIP_CPU, 2, {kRows, kColumns}, {1, kRows}};
  const TensorBounds summarised(transposed, 1e9), unsummarised(transposed, 0);
  const auto around = [&](i64 size) {
    const i64 first = static_cast<i64>(random() % (3 * size)) - size - 1;
    return Interval{first, first + static_cast<i64>(random() % size >> random() % 8)};
  };
  for (int round = 0; round < 2000; ++round) {
    const Interval rows = around(kRows), columns = around(kColumns);
    Interval exact = Interval::none();
    for (i64 row = rows.least; row <= rows.most; ++row) {
      for (i64 column = columns.least; column <= columns.most; ++column) {
        const bool is_inside = row >= -kRows && row < kRows && column >= -kColumns && column < kColumns;
        const i64 value = is_inside ? values[(row + kRows) % kRows + (column + kColumns) % kColumns * kRows] : 0;
        exact = exact.joined({value, value});
      }
    }
    for (const TensorBounds* bounds : {&summarised, &unsummarised}) {
      const Interval bound = bounds->of({rows, columns});
      ASSERT_TRUE(bound.contains(exact.least) && bound.contains(exact.most));
      if (bounds == &summarised && rows.least >= 0 && columns.least >= 0) {
        ASSERT_TRUE(bound.least == exact.least && bound.most == exact.most);
      }
    }
  }
}

}  // namespace
}  // namespace onchip::cpu
