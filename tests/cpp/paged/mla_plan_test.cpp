// Replays the MLA kernel's stream-K on the host, for random steps of serving.
#include "gpu/plan/mla_plan.hpp"

#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <tuple>

#include "paged/paged_random.hpp"

namespace onchip::plan_test {
namespace {

// What all workers do, as find_range and describe_part have them do it.
struct MlaReplay {
  plan::Arena arena;
  plan::MlaPlan plan;
  std::vector<MlaPart> parts;
  std::vector<MlaPartList> lists;
  std::vector<int> loads;  // of each worker, in blocks

  MlaReplay(const Paged& paged, const Machine& machine)
      : plan(plan::plan_mla(paged, plan::paged_sequences(paged), machine, arena)) {
    const MlaWork& work = plan.work;
    MlaTally all;
    for (int i = 0; plan.blocks > 0 && i < work.pieces(); ++i) all = all + work.tally(work.at(i));
    for (int worker = 0; all.units > 0 && worker < work.workers; ++worker) {
      MlaRange range;
      MlaTally before;
      for (int i = 0; i < work.pieces(); ++i) {
        const MlaTally own = work.tally(work.at(i));
        work.claim(range, worker, work.layout(all), i, before, own);
        before = before + own;
      }
      if (work.fixed_parts == 0) lists.insert(lists.end(), {work.cut_list(range, false), work.cut_list(range, true)});
      for (loads.push_back(0); range.begin < range.end; loads.back() += parts.back().blocks()) {
        work.take(range, parts.emplace_back());
      }
    }
    for (int i = 0; work.fixed_parts > 0 && i < plan.lists; ++i) lists.push_back(work.fixed_list(i));
  }

  [[nodiscard]] i64 partial_rows() const { return i64(plan.sums_at - plan.softmaxes_at) / i64{sizeof(PartSoftmax)}; }
};

void make_latent(Attention& problem, int kv_heads, int group) {
  problem.kv_heads = kv_heads;
  problem.heads = kv_heads * group;
  problem.head_dim = 576;
  problem.v_head_dim = 512;
  problem.v_in_k = true;
  problem.k.dtype = problem.q.dtype;
}

void make_random_latent(Attention& problem, int seed) {
  Random random(seed);
  make_latent(problem, random.pick({1, 1, 2, 3}), random.pick({1, 5, 16, 64, 96, 128, 300}));
  if (!random.one_in(3)) return;
  problem.indices.dtype = ONCHIP_INT32;
  problem.top_k = random.length(3000);
}

TEST(MlaPlan, EveryRowMeetsEachOfItsKeysOnce) {
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomStep step(seed);
    const Attention& problem = step.paged.attention;
    make_random_latent(step.paged.attention, seed);
    const MlaReplay replay(step.paged, step.machine);
    const int group = problem.heads / problem.kv_heads;
    // Parts come in the order of their keys, so each row needs only the range so far.
    std::vector<Range> met(plan::query_rows(problem));
    std::vector<int> finals(met.size()), partials(met.size());
    for (const MlaPart& part : replay.parts) {
      ASSERT_LE(part.rows.size(), replay.plan.work.tile_rows.value());
      ASSERT_TRUE(!problem.indices.present() || replay.plan.work.tokens_of(part.rows).size() == 1);
      const int first_token = part.sequence.q_origin * (problem.packed() ? 1 : problem.q_tokens);
      for (int row = part.rows.begin; row < part.rows.end; ++row) {
        const int at = (first_token + row / group) * problem.heads + part.kv_head * group + row % group;
        ++(part.partial_row < 0 ? finals : partials).at(at);
        if (part.keys.size() == 0) continue;
        ASSERT_TRUE(met[at].size() == 0 || met[at].end == part.keys.begin);
        met[at] = {met[at].size() == 0 ? part.keys.begin : met[at].begin, part.keys.end};
      }
    }
    for (size_t at = 0; at < met.size(); ++at)
      ASSERT_TRUE(finals[at] == 0 ? partials[at] > 1 : finals[at] + partials[at] == 1);
    for (int sequence = 0; sequence < problem.batch; ++sequence) {
      const Range tokens = step.queries_of(sequence);
      const Lengths lengths{tokens.size(), step.lengths[sequence]};
      for (int row = 0; row < tokens.size() * problem.heads; ++row) {
        const Range found = met[tokens.begin * problem.heads + row];
        const bool indexed = problem.indices.present();
        const Range wanted =
            indexed ? Range{0, problem.top_k} : problem.visibility.keys_of(row / problem.heads, lengths);
        const Range allowed = indexed ? wanted : problem.visibility.keys_of_any({0, lengths.queries}, lengths);
        ASSERT_EQ(overlap(found, wanted).size(), wanted.size());
        ASSERT_EQ(overlap(found, allowed).size(), found.size()) << "other pages may have been freed";
      }
    }
  }
}

TEST(MlaPlan, EachPartialResultHasItsOwnRowsAndOneList) {
  int cuts = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomStep step(seed);
    make_random_latent(step.paged.attention, seed);
    const MlaReplay replay(step.paged, step.machine);
    using Tile = std::tuple<int, int, int, int>;
    std::map<Tile, std::vector<int>> written, read;
    std::vector<bool> taken(replay.partial_rows());
    for (const MlaPart& part : replay.parts) {
      if (part.partial_row < 0) continue;
      written[{part.sequence.q_origin, part.kv_head, part.rows.begin, part.rows.end}].push_back(part.partial_row);
      for (int row = part.partial_row; row < part.partial_row + part.rows.size(); ++row) {
        ASSERT_FALSE(taken.at(row));
        taken[row] = true;
      }
    }
    for (const MlaPartList& list : replay.lists) {
      if (list.parts == 0) continue;
      const Tile tile{list.q_origin, list.kv_head, list.rows.begin, list.rows.end};
      ASSERT_EQ(list.own, std::ssize(read[tile]));
      ASSERT_EQ(list.parts, std::ssize(written[tile]));
      read[tile].push_back(replay.plan.work.partial_row(list, list.own));
    }
    EXPECT_EQ(read, written);
    cuts += static_cast<int>(written.size());
  }
  EXPECT_GT(cuts, 200);
}

TEST(MlaPlan, BadLengthsAndOffsetsLeadOutsideNoTensor) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomStep step(seed, Offsets::kBad);
    const Attention& problem = step.paged.attention;
    make_latent(step.paged.attention, 1, 5);
    const MlaReplay replay(step.paged, step.machine);
    for (const MlaPart& part : replay.parts) {
      const int origin = problem.packed() ? part.sequence.q_origin : 0;
      ASSERT_TRUE(origin >= 0 && origin + replay.plan.work.tokens_of(part.rows).end <= problem.q_tokens);
      ASSERT_TRUE(part.keys.begin >= 0 && part.keys.end <= step.paged.pages.capacity);
      ASSERT_TRUE(part.partial_row < 0 || part.partial_row + part.rows.size() <= replay.partial_rows());
    }
  }
}

MlaReplay replay_causal(const std::vector<int>& lengths, int queries, int heads) {
  Attention problem = dense_problem(static_cast<int>(lengths.size()), {queries, 1 << 17}, heads, 1, 576, 512);
  problem.visibility.right = 0;
  problem.v_in_k = true;
  Paged paged = paged_problem(problem, 64, kPlainCache);
  paged.pages.lengths = lengths.data();
  paged.pages.lengths_stride = 1;
  return {paged, Machine{}};
}

TEST(MlaPlan, UnevenLengthsAndCausalPromptsLoadAllWorkersAlike) {
  std::vector<int> uneven(40, 3000);
  uneven[7] = 100'000;
  for (const MlaReplay& replay : {replay_causal(uneven, 1, 16), replay_causal({8192}, 8192, 128)}) {
    const double total = std::accumulate(replay.loads.begin(), replay.loads.end(), 0.0);
    EXPECT_LT(std::ranges::max(replay.loads), 1.06 * total / replay.plan.work.workers);
  }
}

TEST(MlaPlan, TilesThatNearlyFillTheWorkersStayWhole) {
  const auto is_cut = testing::Field(&MlaPart::partial_row, testing::Ge(0));
  EXPECT_THAT(replay_causal(std::vector(100, 5000), 1, 64).parts, testing::Not(testing::Contains(is_cut)));
  EXPECT_THAT(replay_causal(std::vector(70, 5000), 1, 64).parts, testing::Contains(is_cut));
  EXPECT_THAT(replay_causal(std::vector(50, 50'000), 1, 128).parts, testing::Contains(is_cut)) << "bound by products";
}

TEST(MlaPlan, IdleWorkersAreSpreadOverTheGridButForTheLastFew) {
  const std::vector<int> loads = replay_causal(std::vector(100, 5000), 1, 16).loads;
  constexpr int kGpcSms = 16;
  for (auto first = loads.begin(); first + kGpcSms < loads.end(); first += kGpcSms)
    EXPECT_GE(std::count(first, first + kGpcSms, 0), 2);
  EXPECT_THAT(std::vector(loads.end() - 8, loads.end()), testing::Each(0));
}

TEST(MlaPlan, TallDecodeTakesEachSequenceThatFitsOneTileAndNoOther) {
  int tall = 0;
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomStep step(seed);
    Attention& problem = step.paged.attention;
    problem.head_dim = problem.v_head_dim = 128;
    problem.heads = problem.kv_heads * 20;
    problem.k.dtype = problem.q.dtype;
    if (plan::plan_paged(step.paged, step.machine).tall_decode.blocks == 0) continue;
    ++tall;
    std::map<int, int> keys, wanted;
    for (const MlaPart& part : MlaReplay(step.paged, step.machine).parts) {
      ASSERT_EQ(part.rows.size(), 20 * step.queries_of(part.sequence.index).size());
      keys[part.sequence.index] += part.keys.size();
    }
    for (int i = 0; i < problem.batch; ++i) {
      const Lengths lengths{step.queries_of(i).size(), step.lengths[i]};
      if (lengths.queries == 0 || lengths.queries > 3) continue;
      wanted[i] = problem.kv_heads * problem.visibility.keys_of_any({0, lengths.queries}, lengths).size();
    }
    EXPECT_EQ(keys, wanted);
  }
  EXPECT_GE(tall, 20);
}

}  // namespace
}  // namespace onchip::plan_test
