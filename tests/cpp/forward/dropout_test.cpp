#include "common/dropout.h"

#include <gtest/gtest.h>

#include <cmath>
#include <initializer_list>
#include <vector>

namespace onchip {
namespace {

struct Element {
  u64 seed = 0;
  u32 sequence = 0;
  u32 head = 0;
  u32 row = 0;
  u32 key = 0;
};

constexpr u32 kSide = 768;
constexpr double kMaxDeviations = 4.5;

// The mean product of the standardised decisions at these offsets from each element of a square, in units of its
// standard deviation if the decisions are independent.
double joint_deviation(float share, std::initializer_list<Element> offsets) {
  const u32 threshold = dropout_threshold(share);
  const double spread = std::sqrt(share * (1 - share));
  double sum = 0;
  for (u32 row = 0; row < kSide; ++row) {
    std::vector<double> products(kSide, 1);
    for (const Element& at : offsets) {
      const DropoutRow state = dropout_row(dropout_head_key(at.seed, at.sequence, at.head), row + at.row);
      for (u32 key = 0; key < kSide; ++key) {
        products[key] *= (dropout_keeps(state, key + at.key, threshold) ? -share : 1 - share) / spread;
      }
    }
    for (const double product : products) sum += product;
  }
  return std::abs(sum) / kSide;
}

TEST(Dropout, DropsTheGivenShare) {
  for (const float share : {0.001F, 0.1F, 0.5F, 0.9F}) EXPECT_LT(joint_deviation(share, {{}}), kMaxDeviations);
}

TEST(Dropout, DecidesNeighboursIndependently) {
  for (const float share : {0.1F, 0.5F}) {
    for (const u32 step : {1U, 2U, 3U, 8U, 64U, 89U, 65536U}) {
      for (const Element& other :
           {Element{.seed = step}, Element{.seed = u64{step} << 32}, Element{.sequence = step}, Element{.head = step},
            Element{.row = step}, Element{.key = step}, Element{.row = step, .key = step}}) {
        EXPECT_LT(joint_deviation(share, {{}, other}), kMaxDeviations) << step;
      }
    }
  }
}

TEST(Dropout, DoesNotTradeOneCoordinateForAnother) {
  const std::vector<Element> steps = {{.seed = 1}, {.sequence = 1}, {.head = 1}, {.row = 1}, {.key = 1}};
  for (size_t first = 0; first < steps.size(); ++first) {
    for (size_t second = 0; second < first; ++second) {
      EXPECT_LT(joint_deviation(0.5F, {steps[first], steps[second]}), kMaxDeviations) << first << " " << second;
    }
  }
}

TEST(Dropout, HasNoParityInRectangles) {
  for (const u32 step : {1U, 2U, 16U}) {
    EXPECT_LT(joint_deviation(0.5F, {{}, {.row = step}, {.key = step}, {.row = step, .key = step}}), kMaxDeviations);
    EXPECT_LT(joint_deviation(0.5F, {{}, {.head = step}, {.key = step}, {.head = step, .key = step}}), kMaxDeviations);
    EXPECT_LT(joint_deviation(0.5F, {{}, {.key = step}, {.key = 2 * step}, {.key = 3 * step}}), kMaxDeviations);
  }
}

TEST(Dropout, DropsABinomialCountInEachRow) {
  constexpr int kRows = 4096;
  double squares = 0;
  for (u32 row = 0; row < kRows; ++row) {
    const DropoutRow state = dropout_row(dropout_head_key(5, 0, 0), row);
    int surplus = 0;
    for (u32 key = 0; key < kSide; ++key) surplus += dropout_keeps(state, key, dropout_threshold(0.5F)) ? 1 : -1;
    squares += surplus * surplus;
  }
  EXPECT_NEAR(squares / kRows / kSide, 1, kMaxDeviations * std::sqrt(2.0 / kRows));
}

TEST(Dropout, ScalesTheShareTo32Bits) {
  EXPECT_EQ(dropout_threshold(0), 0U);
  EXPECT_EQ(dropout_threshold(0.25F), 1U << 30);
  EXPECT_EQ(dropout_threshold(1), 0xFFFFFFFFU);
}

// Users rely on a seed to repeat a run, so these values must not change.
TEST(Dropout, KeepsItsValues) {
  const u64 head_key = dropout_head_key(42, 3, 7);
  const DropoutRow row = dropout_row(head_key, 1000);
  u64 kept = 0;
  for (u32 key = 0; key < 64; ++key) kept |= u64{dropout_keeps(row, key, dropout_threshold(0.5F))} << key;
  EXPECT_EQ(head_key, 0x7F54048358D8AA54ULL);
  EXPECT_EQ(row.start, 0x4523962CU);
  EXPECT_EQ(row.flips, 0x21258E6FU);
  EXPECT_EQ(kept, 0x97DF11991D0F285AULL);
}

}  // namespace
}  // namespace onchip
