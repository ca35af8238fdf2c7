// The tiles of random backward plans, against brute force.
#include "common/backward_work.h"

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>

#include "backward/backward_walk.hpp"

namespace onchip::plan_test {
namespace {

void check_bounds(const BackwardWalk& walk) {
  for (const BackwardTile& tile : walk.tiles) {
    ASSERT_NE(tile.stride, 0);
    ASSERT_TRUE(in_tensors(walk.problem, tile.sequence));
    ASSERT_GT(walk.keys(tile).size(), 0);
    ASSERT_LE(tile.first_key + kBackwardKeys, tile.sequence.lengths.keys);
    ASSERT_TRUE(tile.split >= 0 && tile.split < walk.splits());
    const int group = walk.problem.heads / walk.problem.kv_heads;
    ASSERT_LT(tile.kv_head, walk.problem.kv_heads);
    ASSERT_TRUE(holds(shifted({0, group}, tile.kv_head * group), walk.heads(tile)));
    ASSERT_GE(tile.blocks, 0);
    for (const int block : walk.blocks(tile)) ASSERT_TRUE(block >= 0 && walk.queries(tile, block).size() > 0) << block;
  }
}

void check_coverage(const BackwardWalk& walk) {
  const Attention& problem = walk.problem;
  const std::vector<Range> seen = keys_seen(problem);
  std::vector<std::vector<Range>> visits(seen.size() * problem.heads);
  std::vector<int> writes(all_keys(problem) * problem.kv_heads * walk.splits());
  for (const BackwardTile& tile : walk.tiles) {
    const Range keys = walk.keys(tile);
    const Range heads = walk.heads(tile);
    for (int key = keys.begin; key < keys.end; ++key)
      ++writes.at((key * problem.kv_heads + tile.kv_head) * walk.splits() + tile.split);
    for (const int block : walk.blocks(tile)) {
      const Range queries = walk.queries(tile, block);
      for (int query = queries.begin; query < queries.end; ++query) {
        for (int head = heads.begin; head < heads.end; ++head) visits.at(query * problem.heads + head).push_back(keys);
      }
    }
  }
  ASSERT_EQ(std::ranges::count(writes, 1), std::ssize(writes));
  for (size_t row = 0; row < visits.size(); ++row)
    ASSERT_TRUE(covered_once(seen[row / problem.heads], visits[row])) << "row " << row;
}

void check_blocks(const BackwardWalk& walk) {
  const std::vector<Range> seen = keys_seen(walk.problem);
  for (const BackwardTile& tile : walk.tiles) {
    for (const int block : walk.blocks(tile)) {
      const Range queries = walk.queries(tile, block);
      bool any = false, all = true;
      for (int query = queries.begin; query < queries.end; ++query) {
        any = any || overlap(seen.at(query), walk.keys(tile)).size() > 0;
        all = all && holds(seen.at(query), walk.keys(tile));
      }
      const Range rows = shifted({0, walk.rows}, walk.work.first_row(tile.sequence.lengths, block));
      ASSERT_TRUE(any) << "key " << tile.first_key << ", block " << block;
      ASSERT_EQ(holds(tile.unmasked, rows), all) << "key " << tile.first_key << ", block " << block;
    }
  }
}

// A tile waits for `turn` visitors. If just that many drew their tickets before it, none can wait for a later one.
void check_turns(const BackwardWalk& walk) {
  struct Visitors {
    int count = 0;
    int last_key = INT32_MIN;
  };
  std::map<std::tuple<int, int, int>, Visitors> visitors;
  for (const BackwardTile& tile : walk.tiles) {
    for (const int block : walk.blocks(tile)) {
      Visitors& earlier = visitors[{tile.sequence.index, tile.first_head, block}];
      ASSERT_EQ(walk.work.turn(tile, block), earlier.count) << "key " << tile.first_key << ", block " << block;
      const int key = tile.stride > 0 ? tile.first_key : -tile.first_key;
      ASSERT_LT(earlier.last_key, key);
      earlier = {earlier.count + 1, key};
    }
  }
}

TEST(BackwardWork, StaysInsideItsSequence) { for_random_passes(Offsets::kSound, Passes::kBoth, check_bounds); }

TEST(BackwardWork, StaysInsideTheTensorsWithBadOffsets) {
  for_random_passes(Offsets::kBad, Passes::kBoth, check_bounds);
}

TEST(BackwardWork, WritesEachKeyOnceASplitAndVisitsEachVisiblePairOnce) {
  for_random_passes(Offsets::kSound, Passes::kBoth, check_coverage);
}

TEST(BackwardWork, SkipsHiddenBlocksAndMasksJustThePartialOnes) {
  for_random_passes(Offsets::kSound, Passes::kBoth, check_blocks);
}

TEST(BackwardWork, TilesUnderAWindowReachABlockTogether) {
  Attention problem = dense_problem(8, {8192, 8192}, 8, 8);
  problem.visibility = {.left = 1024, .right = 0};
  const plan::BackwardPlan plan = plan::plan_backward(backward_of(problem), {});
  const BackwardWalk walk(problem, plan, plan.passes.main);
  std::map<int, std::set<int>> steps;
  for (const BackwardTile& tile : walk.tiles) {
    for (int step = 0; const int block : walk.blocks(tile)) steps[block].insert(step++);
  }
  ASSERT_EQ(steps.size(), 8192 / walk.rows);
  for (const auto& [block, own] : steps) EXPECT_LE(*own.rbegin() - *own.begin(), 1) << "block " << block;
}

TEST(BackwardWork, DeterministicCausalTilesReachABlockAfterThoseTheyWaitFor) {
  for (const Lengths lengths : {Lengths{1024, 1024}, Lengths{701, 1131}, Lengths{1131, 701}}) {
    for (const int dim : {64, 128, 256}) {
      Attention problem = dense_problem(8, lengths, 16, 16, dim, dim);
      problem.visibility.right = 0;
      problem.deterministic = true;
      const plan::BackwardPlan plan = plan::plan_backward(backward_of(problem), {});
      const BackwardWalk walk(problem, plan, plan.passes.main);
      for (const auto check : {check_bounds, check_coverage, check_blocks, check_turns}) {
        ASSERT_NO_FATAL_FAILURE(check(walk));
      }
      std::map<int, int> last_step;
      for (const BackwardTile& tile : walk.tiles) {
        if (tile.sequence.index > 0 || tile.kv_head > 0) continue;
        for (int step = 0; const int block : walk.blocks(tile)) {
          // Tiles of keys that every row sees all begin at the first row.
          const bool on_diagonal = tile.first_key >= lengths.position(0);
          if (last_step.contains(block) && on_diagonal) {
            EXPECT_GT(step, last_step[block]) << "key " << tile.first_key;
          }
          last_step[block] = step++;
        }
      }
      EXPECT_GT(walk.tiles.back().stride, 0) << "the last section goes longest first";
    }
  }
}

TEST(BackwardWork, WaitsOnlyForLowerTickets) { for_random_passes(Offsets::kSound, Passes::kMain, check_turns); }

TEST(BackwardWork, CannotDeadlockWithBadOffsets) { for_random_passes(Offsets::kBad, Passes::kMain, check_turns); }

}  // namespace
}  // namespace onchip::plan_test
