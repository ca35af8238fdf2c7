#include "gpu/plan/forward_plan.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

#include "core/error.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_call.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "support/plan_random.hpp"

namespace onchip::plan_test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Property;
using ::testing::Throws;

int splits_of(const Attention& problem) { return one_launch(problem, {}).work.splits.value(); }

TEST(ForwardPlan, SplitsWorkThatCannotFillTheGpu) {
  EXPECT_GT(splits_of(dense_problem(1, {1, 131'072}, 32, 8)), 1);
  EXPECT_GT(splits_of(dense_problem(1, {128, 65'536}, 8, 8)), 1);
  EXPECT_GT(splits_of(dense_problem(1, {4096, 4096}, 1, 1)), 1);
}

// Rows sampled at even steps would all lie at the starts of chunks, where they see next to nothing.
TEST(ForwardPlan, SplitsOneHeadOfCausalChunks) {
  Attention problem = dense_problem(1, {4096, 4096}, 1, 1);
  problem.visibility = {.right = 0, .chunk = 2048};
  EXPECT_GT(splits_of(problem), 1);
}

TEST(ForwardPlan, SplitsAPackedBatchForItsOneLongSequence) {
  constexpr int kBatch = 64, kLong = 131'072, kShort = 128;
  std::vector<int> q_starts{0}, kv_starts{0};
  for (int i = 0; i < kBatch; ++i) {
    q_starts.push_back(i + 1);
    kv_starts.push_back(kv_starts.back() + (i == 20 ? kLong : kShort));
  }
  Attention problem = dense_problem(kBatch, {kBatch, kv_starts.back()}, 32, 8);
  problem.cu_seqlens_q = {.data = q_starts.data(), .dtype = ONCHIP_INT32, .batch_stride = 1};
  problem.cu_seqlens_k = {.data = kv_starts.data(), .dtype = ONCHIP_INT32, .batch_stride = 1};
  problem.max_q_len = 1;
  problem.max_kv_len = kLong;
  EXPECT_GT(splits_of(problem), 1);

  // The planner cannot read the offsets, and as many keys spread evenly would fill the GPU.
  problem.max_kv_len = ceil_div(problem.kv_tokens, kBatch);
  EXPECT_EQ(splits_of(problem), 1);
}

TEST(ForwardPlan, DoesNotSplitAFullGridOrAFewKeys) {
  EXPECT_EQ(splits_of(dense_problem(4, {4096, 4096}, 16, 16)), 1);
  EXPECT_EQ(splits_of(dense_problem(1, {16'384, 16'384}, 32, 8)), 1);
  EXPECT_EQ(splits_of(dense_problem(1, {1, 64}, 1, 1)), 1);
  Attention windowed = dense_problem(1, {1, 131'072}, 1, 1);
  windowed.visibility = {.left = 63, .right = 0};
  EXPECT_EQ(splits_of(windowed), 1);
}

TEST(ForwardPlan, TakesTheLastHeadsRankByRankWhereTheirEightBitsFitL2) {
  const auto band_of = [](int kv_len, int qk_type) {
    Attention problem = dense_problem(1, {8192, kv_len}, 32, 32);
    problem.visibility.right = 0;
    problem.qk_type = qk_type;
    return one_launch(problem, {}).work.grid.order.band;
  };
  EXPECT_EQ(band_of(8192, kInt8), 1);
  EXPECT_GT(band_of(131'072, kInt8), 1);
  EXPECT_GT(band_of(8192, 0), 1);
}

TEST(ForwardPlan, LaunchesNothingWithoutRows) {
  EXPECT_EQ(plan::plan_forward_call(dense_problem(0, {5, 5}, 2, 2), {}).body.plan.blocks, 0);
  EXPECT_EQ(plan::plan_forward_call(dense_problem(2, {0, 5}, 2, 2), {}).body.plan.blocks, 0);
}

TEST(ForwardPlan, NeedsAtMostLinearWorkspace) {
  for (const int heads : {1, 32}) {
    for (int tokens = 1 << 16; tokens <= 1 << 20; tokens *= 2) {
      Attention problem = dense_problem(1, {tokens, tokens}, heads, 1);
      problem.visibility.right = 0;
      EXPECT_LE(plan::plan_forward_call(problem, {}).workspace_bytes, sizeof(float) * tokens * heads) << tokens;
    }
  }
}

TEST(ForwardPlan, GivesEachSplitItsOwnWorkspace) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem random(seed);
    const plan::ForwardCall call = plan::plan_forward_call(random.attention, random.machine);
    const plan::ForwardPlan& plan = call.body.plan;
    if (plan.work.splits.value() == 1) continue;
    const size_t lse_bytes = sizeof(float) * plan.work.splits.value() * plan::query_rows(random.attention);
    ASSERT_LE(plan.counter_at + sizeof(Tickets::Counter), plan.outs_at);
    ASSERT_EQ(plan.outs_at % 16, 0);
    ASSERT_LE(plan.outs_at + lse_bytes * random.attention.v_head_dim, plan.lses_at);
    ASSERT_LE(plan.lses_at + lse_bytes, call.workspace_bytes);
  }
}

TEST(ForwardPlan, CompilesNothingNewForOtherLengthsHeadsOrWindowSizes) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem random(seed);
    const Attention& problem = random.attention;
    Attention tiny =
        with_score(dense_problem(1, {1, 1}, 1, 1, problem.head_dim, problem.v_head_dim), plan::score_kind(problem));
    tiny.visibility.chunk = std::min(problem.visibility.chunk, 1);
    if (problem.visibility.left != kOpenSide) tiny.visibility.left = 0;  // a left edge is a kind of mask
    const plan::ForwardFamily family(tiny, kHopper);
    constexpr auto kConfig = &plan::ForwardChoice::kernel;
    ASSERT_TRUE(
        std::ranges::equal(plan::ForwardFamily(problem, kHopper).members(), family.members(), {}, kConfig, kConfig));
    const plan::ForwardPlan plan = one_launch(problem, random.machine);
    ASSERT_TRUE(plan.blocks == 0 || std::ranges::count(family.members(), plan.kernel, kConfig) == 1);
  }
}

TEST(ForwardPlan, FitsSharedMemoryForEveryPairOfHeadDims) {
  for (int bits = 0; bits < kScoreKinds; ++bits) {
    for (int dim = 1; dim <= 256; ++dim) {
      for (int v_dim = 1; v_dim <= 256; ++v_dim) {
        const plan::ForwardFamily family(with_score(dense_problem(1, {1, 1}, 1, 1, dim, v_dim), score_numbered(bits)),
                                         kHopper);
        ASSERT_FALSE(family.members().empty());
        for (const plan::ForwardChoice& choice : family.members()) {
          const ForwardConfig& config = choice.kernel.hopper();
          ASSERT_LE(config.shared_bytes(), kHopper.shared_bytes) << dim << "/" << v_dim << ", score kind " << bits;
          ASSERT_TRUE(config.tiling.keys > 0 && config.tiling.keys % 16 == 0)
              << dim << "/" << v_dim << ", score kind " << bits;
        }
      }
    }
  }
}

// The kernel finds a row's token by a multiplication, which is exact only while tiles are short.
TEST(ForwardPlan, HasTilesShortEnoughToDivideRowsInSixteenBits) {
  for (const int dim : {64, 96, 128, 256}) {
    const plan::ForwardFamily family(dense_problem(1, {1, 1}, 1, 1, dim, dim), kHopper);
    for (const plan::ForwardChoice& choice : family.members()) {
      const int rows = choice.kernel.hopper().tiling.rows();
      for (int heads = 1; heads <= rows; ++heads) {
        ForwardWork work;
        work.set_gqa_heads(heads);
        for (int row = 0; row < rows; ++row) {
          ASSERT_EQ(work.row_from_first(row).token, row / heads) << "row " << row << ", " << heads << " heads";
          ASSERT_EQ(work.row_from_first(row).head, row % heads) << "row " << row << ", " << heads << " heads";
        }
      }
    }
  }
}

TEST(ForwardCall, GivesAThinLastWaveASplitLaunchOfItsOwn) {
  Attention problem = dense_problem(1, {16384, 16384}, 16, 16);  // 10.4 waves
  const plan::ForwardCall call = plan::plan_forward_call(problem, {});
  ASSERT_TRUE(call.tail.has_value());
  const plan::ForwardLaunch& tail = call.tail.value();  // NOLINT(bugprone-unchecked-optional-access)
  EXPECT_EQ(tail.first_query, 0);
  EXPECT_EQ(call.body.first_query, tail.problem.q_tokens);
  EXPECT_EQ(call.body.problem.q_tokens + tail.problem.q_tokens, problem.q_tokens);
  EXPECT_LE(call.body.plan.work.grid.order.size(), 10 * Machine().sms);
  EXPECT_GT(tail.plan.work.splits.value(), 1);
  EXPECT_GE(call.workspace_bytes,
            tail.plan.lses_at + sizeof(float) * tail.plan.work.splits.value() * plan::query_rows(tail.problem));

  problem.visibility.right = 0;
  EXPECT_FALSE(plan::plan_forward_call(problem, {}).tail.has_value()) << "a causal row depends on where it stands";
}

TEST(ForwardPlan, RefusesMoreTilesThanAKernelCanNumber) {
  for (const Attention& problem :
       {dense_problem(1 << 20, {1, 1}, 1 << 12, 1 << 12), dense_problem(1, {kMaxTokens, 1}, 1024, 1024),
        dense_problem(kMaxTokens, {kMaxTokens, kMaxTokens}, 16, 1)}) {
    EXPECT_THAT([&] { plan::plan_forward_call(problem, {}); },
                Throws<Failure>(AllOf(Property(&Failure::status, ONCHIP_UNSUPPORTED),
                                      Property(&Failure::what, HasSubstr("tiles")))));
  }
}

}  // namespace
}  // namespace onchip::plan_test
