#include "cpu/long_keys.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <random>
#include <vector>

#include "common/quantize_recipe.h"
#include "cpu/backend.hpp"

namespace onchip::cpu {
namespace {

using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

using LongKeys = std::array<LongKey, kKeyGroups>;

constexpr int kDim = 64;

// Every row starts as ones.
class Block {
 public:
  explicit Block(int missing = 0) : missing_(missing), numbers_((kQuantizedBlockKeys - missing) * kDim, 1) {}

  std::span<float> row(int key) { return std::span(numbers_).subspan((key - missing_) * kDim, kDim); }
  void fill(int key, float x) { std::ranges::fill(row(key), x); }

  // With numbers that E4M3 holds exactly at this phase.
  void suit(int key, int phase) {
    for (float& x : row(key)) x = static_cast<float>(8 + random_() % 8) * std::exp2(recipe::value_phase(phase));
  }

  LongKeys long_keys() {
    LongKeys found;
    find_long_keys(rows(), missing_ > 0, found);
    return found;
  }

  int phase(const LongKeys& keys) { return best_value_phase(rows(), keys, 4, chosen_tile_ops()); }

 private:
  BlockRows rows() { return {{numbers_.data(), kDim}, missing_, kDim}; }

  int missing_;
  std::vector<float> numbers_;
  std::mt19937 random_{0};
};

TEST(LongKeys, WeighMoreTheFurtherTheyStandOut) {
  Block keys;
  keys.fill(5, 1.2F);
  keys.fill(32 + 7, -2);
  keys.fill(64 + 31, 1e30F);
  EXPECT_THAT(keys.long_keys(), ElementsAre(FieldsAre(5, 0), FieldsAre(7, 12), FieldsAre(31, 255)));
}

TEST(LongKeys, IncludeTheFirstKeyButNoneThatIsMissingOrNaN) {
  Block keys(60);
  keys.fill(70, kNaN);
  keys.fill(71, 3);
  // The lengths sum to 33, and 16 * (3 * 32 / 33 - 1.1875) is 27.5.
  EXPECT_THAT(keys.long_keys(), ElementsAre(FieldsAre(_, 0), FieldsAre(28, 64), FieldsAre(7, 27)));
}

TEST(LongKeys, GetThePhaseThatRoundsTheirValuesBest) {
  for (int phase = 0; phase < recipe::kValuePhases; ++phase) {
    Block values(40);
    values.suit(32 + 9, phase);
    EXPECT_EQ(values.phase({{{0, 0}, {9, 1}, {0, 0}}}), phase);
    EXPECT_EQ(values.phase({{{0, 0}, {9, 0}, {0, 0}}}), 0);
  }
}

TEST(LongKeys, TheHeavierOfTwoDecides) {
  Block values;
  values.suit(3, 11);
  values.suit(64 + 4, 22);
  EXPECT_EQ(values.phase({{{3, 200}, {0, 0}, {4, 1}}}), 11);
  EXPECT_EQ(values.phase({{{3, 1}, {0, 0}, {4, 200}}}), 22);
}

}  // namespace
}  // namespace onchip::cpu
