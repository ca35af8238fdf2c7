#include "common/work_order.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "common/work_grid.h"
#include "plan_random.hpp"

namespace onchip::plan_test {
namespace {

using Items = std::vector<std::pair<int, int>>;  // track and rank

Items items_of(const WorkOrder& order) {
  Items items;
  for (int index = 0; index < order.size(); ++index) items.emplace_back(order.at(index).track, order.at(index).rank);
  return items;
}

// Plainly each tile once, and the ranks of a track in ascending order.
Items section_by_section(const WorkOrder& order) {
  Items items;
  const auto add_section = [&](int begin, int end) {
    for (int rank = 0; rank < order.ranks; ++rank) {
      for (int track = begin; track < end; ++track) items.emplace_back(track, rank);
    }
  };
  const int before_last = order.tracks - order.last_section;
  for (int first = 0; first < before_last; first += order.section)
    add_section(first, std::min(first + order.section, before_last));
  add_section(before_last, order.tracks);
  return items;
}

TEST(WorkOrder, TakesEachTileOnceBySectionAndThenByRank) {
  for (int seed = 0; seed < 3000; ++seed) {
    Random random(seed);
    const int tracks = random.between(1, 40);
    const WorkOrder order{tracks, random.between(1, 9), random.between(1, tracks), random.length(tracks)};
    ASSERT_EQ(items_of(order), section_by_section(order)) << "seed " << seed;
  }
}

TEST(WorkOrder, ReachesTheLastOfABillionTiles) {
  for (const int last_section : {0, 5, 32'768}) {
    const WorkOrder order{32'768, 32'767, 1000, last_section};
    EXPECT_EQ(order.at(order.size() - 1).track, 32'767);
    EXPECT_EQ(order.at(order.size() - 1).rank, 32'766);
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
  }
}

}  // namespace
}  // namespace onchip::plan_test
