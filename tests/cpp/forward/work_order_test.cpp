#include "common/work_order.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/work_grid.h"
#include "support/plan_random.hpp"

namespace onchip::plan_test {
namespace {

using Items = std::vector<std::pair<int, int>>;  // track and rank

Items items_of(const WorkOrder& order) {
  Items items;
  for (int index = 0; index < order.size(); ++index) items.emplace_back(order.at(index).track, order.at(index).rank);
  return items;
}

WorkOrder random_order(int seed) {
  Random random(seed);
  const int sharing = random.pick({1, 1, 2, 3, 8});
  const int groups = random.between(1, 40);
  const int ranks = random.between(1, 20);
  return {.tracks = groups * sharing,
          .ranks = ranks,
          .section = random.between(1, groups) * sharing,
          .last_section = random.length(groups) * sharing,
          .band = random.between(1, ranks),
          .sharing = sharing};
}

Items patch_by_patch(const WorkOrder& order) {
  Items items;
  const auto add_patch = [&](Range tracks, Range ranks) {
    for (int rank = ranks.begin; rank < ranks.end; ++rank) {
      for (int track = tracks.begin; track < tracks.end; ++track) items.emplace_back(track, rank);
    }
  };
  const int before_last = order.tracks - order.last_section;
  for (int track = 0; track < before_last; track += order.section)
    add_patch({track, std::min(track + order.section, before_last)}, {0, order.ranks});
  for (int rank = 0; rank < order.ranks; rank += order.band) {
    for (int track = before_last; track < order.tracks; track += order.sharing)
      add_patch({track, track + order.sharing}, {rank, std::min(rank + order.band, order.ranks)});
  }
  return items;
}

TEST(WorkOrder, TakesEachTileOnceAndTheRanksOfATrackInAscendingOrder) {
  for (int seed = 0; seed < 3000; ++seed) {
    const WorkOrder order = random_order(seed);
    std::vector<int> next_rank(order.tracks);
    for (const auto& [track, rank] : items_of(order)) ASSERT_EQ(rank, next_rank.at(track)++) << "seed " << seed;
    ASSERT_EQ(std::ranges::count(next_rank, order.ranks), order.tracks) << "seed " << seed;
  }
}

// A backward tile waits for lower ranks of its KV head, whichever split they belong to.
TEST(WorkOrder, GivesLowerRanksLowerTicketsAmongSharingTracks) {
  for (int seed = 0; seed < 3000; ++seed) {
    const WorkOrder order = random_order(seed);
    std::vector<int> latest_rank(order.tracks / order.sharing);
    for (const auto& [track, rank] : items_of(order))
      ASSERT_LE(std::exchange(latest_rank.at(track / order.sharing), rank), rank) << "seed " << seed;
  }
}

TEST(WorkOrder, TakesSectionsByRankAndTheLastOneInBands) {
  const WorkOrder small{.tracks = 6, .ranks = 3, .section = 2, .last_section = 4, .band = 2, .sharing = 2};
  const Items expected{{0, 0}, {1, 0}, {0, 1}, {1, 1}, {0, 2}, {1, 2},                  // a section
                       {2, 0}, {3, 0}, {2, 1}, {3, 1}, {4, 0}, {5, 0}, {4, 1}, {5, 1},  // a whole band
                       {2, 2}, {3, 2}, {4, 2}, {5, 2}};                                 // a partial one
  EXPECT_EQ(items_of(small), expected);
  for (int seed = 0; seed < 3000; ++seed) {
    const WorkOrder order = random_order(seed);
    ASSERT_EQ(items_of(order), patch_by_patch(order)) << "seed " << seed;
  }
}

TEST(WorkOrder, ReachesTheLastOfABillionTiles) {
  for (const int sharing : {1, 8}) {
    for (const int last_section : {0, 5 * sharing, 32'768}) {
      for (const int band : {1, 8191, 32'767}) {
        const WorkOrder order{32'768, 32'767, 1000, last_section, band, sharing};
        EXPECT_EQ(order.at(order.size() - 1).track, 32'767);
        EXPECT_EQ(order.at(order.size() - 1).rank, 32'766);
      }
    }
  }
}

TEST(WorkOrder, HasTheWidestSectionsOfWholeKvHeadsThatFit) {
  for (int seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int sharing = random.between(1, 6);
    WorkGrid grid;
    grid.keeps_keys = random.one_in(2);
    grid.tile_tokens = Divisor(128);
    grid.tracks = Divisor(sharing * random.between(1, 8));
    grid.sharing_tracks = Divisor(sharing);
    grid.section_tokens = random.between(0, 20'000);
    grid.last_section_tiles = random.length(400);
    const Lengths lengths{random.between(1, 5000), random.between(1, 5000)};
    const int streamed = grid.keeps_keys ? lengths.queries : lengths.keys;

    const WorkOrder order = grid.order_of(random.between(1, 5), lengths, true);
    const int kv_heads = order.section / sharing;
    ASSERT_EQ(order.section % sharing, 0);
    ASSERT_TRUE(kv_heads == 1 || kv_heads * streamed <= grid.section_tokens);
    ASSERT_TRUE(order.section == order.tracks || (kv_heads + 1) * streamed > grid.section_tokens);
    ASSERT_LE(order.last_section, order.tracks);
    ASSERT_GE(order.last_section * order.ranks, std::min(grid.last_section_tiles, order.size()));
    ASSERT_EQ(order.sharing, sharing);
    ASSERT_EQ(order.last_section % sharing, 0);
    ASSERT_LT((order.last_section - sharing) * order.ranks, grid.last_section_tiles);
    ASSERT_TRUE(order.band >= 1 && order.band <= order.ranks);
  }
}

}  // namespace
}  // namespace onchip::plan_test
