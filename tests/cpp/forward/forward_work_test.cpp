// The tiles of random forward plans, against brute force.
#include "common/forward_work.h"

#include <gtest/gtest.h>

#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_plan.hpp"
#include "support/plan_random.hpp"
#include "support/plan_reference.hpp"

namespace onchip::plan_test {
namespace {

constexpr int kSeeds = 500;

struct Walk {
  explicit Walk(const Attention& attention, const Machine& machine)
      : problem(attention), plan(one_launch(attention, machine)) {
    if (plan.blocks > 0) tiles = tiles_of<ForwardTile>(plan.work);
  }

  [[nodiscard]] int splits() const { return plan.work.splits.value(); }

  // Numbered through the batch.
  [[nodiscard]] Range queries(const ForwardTile& tile) const {
    return shifted({std::max(tile.first_token, 0), tile.first_token + plan.work.tile_tokens()},
                   first_query(problem, tile.sequence));
  }

  // Within the sequence.
  [[nodiscard]] Range block(const ForwardTile& tile, int index) const {
    const int keys = plan.kernel.keys;
    return shifted({0, keys}, tile.first_key + index * keys);
  }

  [[nodiscard]] Range keys(const ForwardTile& tile) const {
    return {std::max(block(tile, 0).begin, 0), block(tile, tile.blocks - 1).end};
  }

  const Attention& problem;
  plan::ForwardPlan plan;
  std::vector<ForwardTile> tiles;
};

void check_bounds(const Walk& walk) {
  const Attention& problem = walk.problem;
  const ForwardWork& work = walk.plan.work;
  ASSERT_TRUE(walk.plan.blocks == 0 || work.tile_tokens() * work.gqa_heads <= walk.plan.kernel.rows);
  for (int row = 0; walk.plan.blocks > 0 && row < walk.plan.kernel.rows; ++row)
    ASSERT_EQ(work.row_from_first(row).token, row / work.gqa_heads) << "row " << row;
  for (const ForwardTile& tile : walk.tiles) {
    ASSERT_TRUE(in_tensors(problem, tile.sequence));
    ASSERT_GT(tile.blocks, 0);
    ASSERT_GT(walk.queries(tile).size(), 0);
    ASSERT_LE(tile.first_token + work.tile_tokens(), tile.sequence.lengths.queries);
    ASSERT_LE(walk.block(tile, tile.blocks - 1).end, tile.sequence.lengths.keys);
    ASSERT_TRUE(tile.split >= 0 && tile.split < walk.splits());
    ASSERT_TRUE(tile.kv_head >= 0 && tile.kv_head < problem.kv_heads);
    const int group = problem.heads / problem.kv_heads;
    ASSERT_TRUE(holds(shifted({0, group}, tile.kv_head * group), shifted({0, work.gqa_heads}, tile.first_head)));
  }
}

void check_coverage(const Walk& walk) {
  const Attention& problem = walk.problem;
  const std::vector<Range> seen = keys_seen(problem);
  std::vector<std::vector<Range>> read(seen.size() * problem.heads);
  std::vector<int> writes(read.size() * walk.splits());
  for (const ForwardTile& tile : walk.tiles) {
    for (int query = walk.queries(tile).begin; query < walk.queries(tile).end; ++query) {
      for (int head = tile.first_head; head < tile.first_head + walk.plan.work.gqa_heads; ++head) {
        const int row = query * problem.heads + head;
        ++writes.at(row * walk.splits() + tile.split);
        read.at(row).push_back(shifted(walk.keys(tile), first_key(problem, tile.sequence)));
      }
    }
  }
  ASSERT_EQ(std::ranges::count(writes, 1), std::ssize(writes));
  for (size_t row = 0; row < read.size(); ++row)
    ASSERT_TRUE(covered_once(seen[row / problem.heads], read[row])) << "row " << row;
}

void check_blocks(const Walk& walk) {
  const std::vector<Range> seen = keys_seen(walk.problem);
  for (const ForwardTile& tile : walk.tiles) {
    const Range queries = walk.queries(tile);
    for (int index = 0; index < tile.blocks; ++index) {
      const Range block = walk.block(tile, index);
      const Range keys = shifted(block, first_key(walk.problem, tile.sequence));
      bool any = false, all = true;
      for (int query = queries.begin; query < queries.end; ++query) {
        any = any || overlap(seen.at(query), keys).size() > 0;
        all = all && seen.at(query).size() > 0 && holds(seen.at(query), keys);
      }
      // A tile without keys reads one block from before the sequence, which is zeros.
      ASSERT_TRUE(any || (tile.blocks == 1 && block.end <= 0)) << "key " << block.begin;
      ASSERT_EQ(holds(tile.unmasked, block), all) << "key " << block.begin;
    }
  }
}

// The kernel finds a block's scales and values by its number, so it must be a quantised block.
void check_scale_blocks(const Walk& walk) {
  const QuantizedLayout layout = plan::quantized_layout(walk.problem);
  const int keys = walk.plan.kernel.keys;
  for (const ForwardTile& tile : walk.tiles) {
    if (walk.block(tile, 0).end <= 0) continue;
    const int before = tile.first_key - QuantizedLayout::first_key(tile.sequence.lengths.keys);
    ASSERT_TRUE(before >= 0 && before % keys == 0 && keys == kQuantizedBlockKeys) << before << ", " << keys;
    const int last_block = (before + (tile.blocks - 1) * keys) / kQuantizedBlockKeys;
    ASSERT_LT(QuantizedLayout::first_slot(tile.sequence, walk.problem.packed()) + last_block, layout.slots);
  }
}

void for_random_plans(Offsets offsets, void (*check)(const Walk&), bool only_fp8 = false) {
  int split = 0, packing = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    RandomProblem random(seed, offsets);
    random.attention.quantizes = (only_fp8 || seed % 4 == 0) && random.attention.dropout == 0;
    random.attention.qk_type = random.attention.quantizes ? kE4M3 : 0;
    if (only_fp8 && !random.attention.quantizes) continue;
    const Walk walk(random.attention, random.machine);
    ASSERT_LE(walk.plan.blocks, random.machine.sms);
    ASSERT_NO_FATAL_FAILURE(check(walk));
    split += walk.splits() > 1;
    packing += walk.plan.work.gqa_heads > 1;
  }
  EXPECT_GE(split, 10) << "the random problems no longer test splits";
  EXPECT_GE(packing, 10) << "the random problems no longer test packed heads";
}

TEST(ForwardWork, StaysInsideItsSequenceAndKvHead) { for_random_plans(Offsets::kSound, check_bounds); }

TEST(ForwardWork, StaysInsideTheTensorsWithBadOffsets) { for_random_plans(Offsets::kBad, check_bounds); }

TEST(ForwardWork, WritesEachRowOnceASplitAndReadsEachVisibleKeyOnce) {
  for_random_plans(Offsets::kSound, check_coverage);
}

TEST(ForwardWork, SkipsHiddenBlocksAndMasksJustThePartialOnes) { for_random_plans(Offsets::kSound, check_blocks); }

TEST(ForwardWork, KeepsFp8BlocksWithinTheirScales) {
  for (const Offsets offsets : {Offsets::kSound, Offsets::kBad}) for_random_plans(offsets, check_scale_blocks, true);
}

TEST(ForwardWork, SplitsTheLongestSequenceWithoutOverflow) {
  for (const int dim : {64, 128, 256}) {
    for (int bits = 0; bits < kScoreKinds; ++bits) {
      const Attention problem = with_score(dense_problem(1, {1, kMaxTokens}, 1, 1, dim, dim), score_numbered(bits));
      const Walk walk(problem, {});
      ASSERT_GT(walk.splits(), 1);
      ASSERT_NO_FATAL_FAILURE(check_bounds(walk));
      std::vector<Range> read(walk.tiles.size());
      std::ranges::transform(walk.tiles, read.begin(), [&](const ForwardTile& tile) { return walk.keys(tile); });
      EXPECT_TRUE(covered_once({0, kMaxTokens}, read)) << "head dim " << dim << ", score kind " << bits;
    }
  }
}

}  // namespace
}  // namespace onchip::plan_test
