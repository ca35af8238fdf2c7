#include "common/visibility.h"

#include <gtest/gtest.h>

#include "support/plan_random.hpp"
#include "support/plan_reference.hpp"

namespace onchip::plan_test {
namespace {

// One side of the attention, so that keys of rows and rows of keys share their checks.
struct Side {
  Visibility mask;
  Lengths lengths;
  bool of_rows;

  [[nodiscard]] int size() const { return of_rows ? lengths.queries : lengths.keys; }
  [[nodiscard]] int other_size() const { return of_rows ? lengths.keys : lengths.queries; }
  [[nodiscard]] bool meets(int own, i64 other) const {
    return of_rows ? sees(mask, lengths, own, other) : sees(mask, lengths, other, own);
  }
  [[nodiscard]] Range of(int own) const { return of_rows ? mask.keys_of(own, lengths) : mask.rows_of(own, lengths); }
  [[nodiscard]] Range of_any(Range own) const {
    return of_rows ? mask.keys_of_any(own, lengths) : mask.rows_of_any(own, lengths);
  }
  [[nodiscard]] Range of_all(Range own) const {
    return of_rows ? mask.keys_of_all(own, lengths) : mask.rows_of_all(own, lengths);
  }
};

void check(const Side& side, Range tile, int other) {
  int met = 0;
  for (int own = tile.begin; own < tile.end; ++own) {
    ASSERT_EQ(side.of(own).contains(other), side.meets(own, other)) << own << " and " << other;
    met += side.meets(own, other);
  }
  ASSERT_EQ(side.of_any(tile).contains(other), met > 0) << tile.begin << " to " << tile.end << " and " << other;
  ASSERT_EQ(side.of_all(tile).contains(other), met == tile.size())
      << tile.begin << " to " << tile.end << " and " << other;
}

TEST(Visibility, AgreesWithTheDefinitionOnShortSequences) {
  for (int seed = 0; seed < 5000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Side side{random.visibility(20), {random.between(1, 30), random.between(0, 30)}, random.one_in(2)};
    if (side.size() == 0) continue;
    const int begin = random.between(0, side.size() - 1);
    const Range tile{begin, random.between(begin + 1, side.size())};
    for (int other = -2; other < side.other_size() + 2; ++other) ASSERT_NO_FATAL_FAILURE(check(side, tile, other));
  }
}

TEST(Visibility, AgreesWithTheDefinitionAtTheLongestLengths) {
  for (int seed = 0; seed < 20'000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto length = [&] { return random.pick({1, 2, random.between(1, kMaxTokens), kMaxTokens - 1, kMaxTokens}); };
    const auto reach = [&] { return random.pick({0, length(), kOpenSide - 1, kOpenSide}); };
    const Side side{{reach(), reach(), random.one_in(2) ? length() : 0}, {length(), length()}, random.one_in(2)};
    const int begin = random.pick({0, random.between(0, side.size() - 1), std::max(side.size() - 3, 0)});
    const Range tile{begin, std::min(begin + random.between(1, 4), side.size())};
    // Too many to try all: the answer changes at the edges, and a range wrongly empty would miss the diagonal.
    const int diagonal = begin + side.other_size() - side.size();
    for (const Range range :
         {side.of_any(tile), side.of_all(tile), Range{0, side.other_size()}, Range{diagonal, diagonal}}) {
      for (const int other : {range.begin - 1, range.begin, range.end - 1, range.end}) {
        ASSERT_NO_FATAL_FAILURE(check(side, tile, other));
      }
    }
  }
}

TEST(Visibility, LinesQueriesUpWithTheLastKeys) {
  const Visibility causal{.right = 0};
  EXPECT_EQ(causal.keys_of(0, {2, 5}).size(), 4);
  EXPECT_EQ(causal.keys_of(2, {5, 2}).size(), 0);
  EXPECT_EQ(causal.keys_of(3, {5, 2}).size(), 1);
}

}  // namespace
}  // namespace onchip::plan_test
