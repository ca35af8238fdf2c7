// The sums of dQ: where the senders put them and where the postprocess looks for them.
#include <gtest/gtest.h>

#include <optional>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "backward/backward_walk.hpp"

namespace onchip::plan_test {
namespace {

// first_turn takes its rows at compile time.
template <int kRows = 8>
i64 first_turn(const QuerySums& sums, int rows, const Sequences& all, const Sequence& sequence, int head) {
  if (rows == kRows) return sums.first_turn<kRows>(all, sequence, head);
  if constexpr (kRows < 256) return first_turn<kRows + 8>(sums, rows, all, sequence, head);
  throw std::invalid_argument("no block has " + std::to_string(rows) + " rows");
}

struct Place {
  i64 pair = -1;
  i64 turn = -1;
  int second = 0;  // which token of the pair
  int swizzle = 0;

  bool operator==(const Place&) const = default;
};

QuerySums sums_of(const BackwardWalk& walk) {
  return {.pairs_per_head = walk.plan.pairs_per_head, .turns_per_head = walk.plan.turns_per_head};
}

// Calls visit(tile, query, head, place) for each row that a sender sends.
template <typename Visit>
void for_each_sent(const BackwardWalk& walk, Visit visit) {
  const QuerySums sums = sums_of(walk);
  const Sequences& all = walk.work.grid.sequences;
  for (const BackwardTile& tile : walk.tiles) {
    for (const int block : walk.blocks(tile)) {
      const int first_row = walk.work.first_row(tile.sequence.lengths, block);
      for (int head = walk.heads(tile).begin; head < walk.heads(tile).end; ++head) {
        const i64 turn = first_turn(sums, walk.rows, all, tile.sequence, head) + block;
        const i64 pairs =
            head * sums.pairs_per_head + QuerySums::end_pair(all, tile.sequence) - (block + 1) * (walk.rows / 2);
        for (int row = std::max(-first_row, 0); row < walk.rows; ++row) {
          visit(tile, first_query(walk.problem, tile.sequence) + first_row + row, head,
                Place{pairs + row / 2, turn, row % 2, QuerySums::swizzle(row / 2)});
        }
      }
    }
  }
}

// For a query outside every sequence, the pair is read and ignored, and there is no turn.
Place gathered(const BackwardWalk& walk, int query, int head) {
  const QuerySums sums = sums_of(walk);
  const Sequences& all = walk.work.grid.sequences;
  const int index = all.packed() ? all.holder_of(query) : query / all.tokens.queries;
  Sequence sequence{0, query, 0, {1, 0}};
  if (index >= 0) sequence = all.packed() ? all.piece(index) : all.unpacked(index);
  const int from_end = sequence.lengths.queries - 1 - (query - first_query(walk.problem, sequence));
  EXPECT_TRUE(from_end >= 0 && from_end < sequence.lengths.queries) << "query " << query << " is not in its holder";
  return {head * sums.pairs_per_head + QuerySums::end_pair(all, sequence) - 1 - from_end / 2,
          index < 0 ? -1 : first_turn(sums, walk.rows, all, sequence, head) + from_end / walk.rows, 1 - from_end % 2,
          QuerySums::swizzle(3 - from_end / 2 % 4)};
}

bool in_workspace(const BackwardWalk& walk, const Place& place) {
  const int heads = walk.problem.heads;
  return place.pair >= 0 && place.pair < heads * walk.plan.pairs_per_head &&
         place.turn < heads * walk.plan.turns_per_head;
}

void check_in_workspace(const BackwardWalk& walk) {
  int outside = 0;
  for_each_sent(walk, [&](const BackwardTile&, int, int, const Place& place) {
    outside += place.turn < 0 || !in_workspace(walk, place);
  });
  ASSERT_EQ(outside, 0);
  for (int query = 0; query < all_queries(walk.problem); ++query) {
    for (const int head : {0, walk.problem.heads - 1})
      ASSERT_TRUE(in_workspace(walk, gathered(walk, query, head))) << "query " << query;
  }
}

void check_agreement(const BackwardWalk& walk) {
  const int heads = walk.problem.heads;
  std::vector<Place> sent(all_queries(walk.problem) * heads);
  std::vector<bool> announced(heads * walk.plan.turns_per_head);
  for_each_sent(walk, [&](const BackwardTile&, int query, int head, const Place& place) {
    sent.at(query * heads + head) = place;
    announced.at(place.turn) = true;
  });
  for (int row = 0; row < std::ssize(sent); ++row) {
    const Place place = gathered(walk, row / heads, row % heads);
    // Sums that nobody sent are garbage, which only a turn of zero keeps out of dQ.
    const bool taken = place.turn >= 0 && announced.at(place.turn);
    ASSERT_EQ(taken ? place : Place{}, sent[row]) << "row " << row;
  }
}

void check_disjoint(const BackwardWalk& walk) {
  using Owner = std::tuple<int, int, int>;  // sequence, head, and pair or block from the end
  std::vector<std::optional<Owner>> pairs(walk.problem.heads * walk.plan.pairs_per_head);
  std::vector<std::optional<Owner>> turns(walk.problem.heads * walk.plan.turns_per_head);
  int clashes = 0;
  const auto claim = [&](std::optional<Owner>& slot, const Owner& owner) {
    clashes += std::exchange(slot, owner).value_or(owner) != owner;
  };
  for_each_sent(walk, [&](const BackwardTile& tile, int query, int head, const Place& place) {
    const int from_end = first_query(walk.problem, tile.sequence) + tile.sequence.lengths.queries - 1 - query;
    claim(pairs.at(place.pair), {tile.sequence.index, head, from_end / 2});
    claim(turns.at(place.turn), {tile.sequence.index, head, from_end / walk.rows});
  });
  ASSERT_EQ(clashes, 0);
}

TEST(QuerySums, LieInsideTheWorkspace) { for_random_passes(Offsets::kSound, Passes::kMain, check_in_workspace); }

TEST(QuerySums, LieInsideTheWorkspaceWithBadOffsets) {
  for_random_passes(Offsets::kBad, Passes::kMain, check_in_workspace);
}

TEST(QuerySums, AreGatheredFromWhereTheyWereSent) {
  for_random_passes(Offsets::kSound, Passes::kMain, check_agreement);
}

TEST(QuerySums, ShareNoPairOrTurn) { for_random_passes(Offsets::kSound, Passes::kMain, check_disjoint); }

}  // namespace
}  // namespace onchip::plan_test
