// One pass of a backward plan, with its tiles listed.
#pragma once

#include <gtest/gtest.h>

#include "gpu/plan/backward_plan.hpp"
#include "support/plan_random.hpp"
#include "support/plan_reference.hpp"

namespace onchip::plan_test {

struct BackwardWalk {
  BackwardWalk(const Attention& attention, const plan::BackwardPlan& whole, const BackwardConfig& pass)
      : problem(attention), plan(whole), work(whole.work_of(pass)), rows(pass.tiling.rows) {
    if (plan.blocks > 0) tiles = tiles_of<BackwardTile>(work);
  }

  [[nodiscard]] int splits() const { return work.splits.value(); }

  [[nodiscard]] std::vector<int> blocks(const BackwardTile& tile) const {
    std::vector<int> all(tile.blocks);
    for (int i = 0; i < tile.blocks; ++i) all[i] = tile.first_block + (tile.skipped + i) % tile.blocks * tile.stride;
    return all;
  }

  [[nodiscard]] Range heads(const BackwardTile& tile) const { return shifted({0, work.tile_heads}, tile.first_head); }

  // These two number tokens through the batch.
  [[nodiscard]] Range keys(const BackwardTile& tile) const {
    return shifted({std::max(tile.first_key, 0), tile.first_key + kBackwardKeys}, first_key(problem, tile.sequence));
  }

  [[nodiscard]] Range queries(const BackwardTile& tile, int block) const {
    const int first = work.first_row(tile.sequence.lengths, block);
    return shifted({std::max(first, 0), first + rows}, first_query(problem, tile.sequence));
  }

  const Attention& problem;
  const plan::BackwardPlan& plan;
  BackwardWork work;
  int rows;
  std::vector<BackwardTile> tiles;
};

enum class Passes { kMain, kBoth };

inline void for_random_passes(Offsets offsets, Passes passes, void (*check)(const BackwardWalk&)) {
  int split = 0, by_heads = 0, banded = 0, rotated = 0;
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem random(seed, offsets);
    const plan::BackwardPlan plan = plan::plan_backward(backward_of(random.attention), random.machine);
    ASSERT_LE(plan.blocks, random.machine.sms);
    ASSERT_NO_FATAL_FAILURE(check({random.attention, plan, plan.passes.main}));
    if (passes == Passes::kBoth && plan.passes.values) {
      ASSERT_NO_FATAL_FAILURE(check({random.attention, plan, *plan.passes.values}));
    }
    split += plan.work.splits.value() > 1;
    by_heads += plan.work.splits.value() > plan.work.block_splits.value() && plan.work.block_splits.value() > 1;
    rotated += plan.work_of(plan.passes.main).period.value() > 1;
    const WorkGrid& grid = plan.work.grid;
    if (plan.blocks == 0 || grid.sequences.packed()) continue;
    banded += grid.order.band < grid.order.ranks && grid.order.sharing < grid.order.last_section;
  }
  EXPECT_GE(split, 10) << "the random problems no longer test splits";
  EXPECT_GE(by_heads, 3) << "the random problems no longer test splits of both heads and blocks";
  EXPECT_GE(rotated, 10) << "the random problems no longer test windows";
  if (offsets == Offsets::kSound) {
    EXPECT_GE(banded, 10) << "the random problems no longer test bands";
  }
}

}  // namespace onchip::plan_test
