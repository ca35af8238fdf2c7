#include "gpu/plan/backward_plan.hpp"

#include <gmock/gmock.h>

#include <utility>

#include "core/error.hpp"
#include "gpu/plan/common.hpp"
#include "support/plan_random.hpp"

namespace onchip::plan_test {
namespace {

using ::testing::Property;
using ::testing::Throws;

plan::BackwardPlan plan_of(const Attention& problem, const Machine& machine = {}) {
  return plan::plan_backward(backward_of(problem), machine);
}

size_t float_d_q_bytes(const Attention& problem) {
  return sizeof(float) * plan::query_rows(problem) * problem.head_dim;
}

TEST(BackwardPlan, SplitsOnlyWorkThatCannotFillTheGpu) {
  EXPECT_GT(plan_of(dense_problem(1, {65'536, 128}, 8, 8)).work.splits.value(), 1);
  EXPECT_GT(plan_of(dense_problem(1, {4096, 4096}, 32, 1)).work.splits.value(), 1);
  EXPECT_EQ(plan_of(dense_problem(4, {4096, 4096}, 16, 16)).work.splits.value(), 1);
  EXPECT_EQ(plan_of(dense_problem(1, {1, 128}, 1, 1)).work.splits.value(), 1);
}

TEST(BackwardPlan, SplitsHeadsBeforeBlocksUnlessDeterministic) {
  Attention problem = dense_problem(1, {4096, 4096}, 8, 1);
  problem.visibility.right = 0;
  EXPECT_EQ(plan_of(problem).work.tile_heads, 1);
  problem.deterministic = true;
  EXPECT_EQ(plan_of(problem).work.tile_heads, 8);
  EXPECT_GT(plan_of(problem).work.block_splits.value(), 1);
}

TEST(BackwardPlan, SparesSmsForManyShortSequences) {
  // The shapes of test_backward_overlap.py.
  const std::pair<Attention, Visibility> cases[] = {
      {dense_problem(48, {301, 301}, 12, 12), {.right = 0}},
      {dense_problem(96, {301, 301}, 12, 12, 64, 64), {}},
      {dense_problem(48, {301, 301}, 12, 12, 192, 128), {.right = 0}},
      {dense_problem(96, {301, 301}, 6, 3, 256, 256), {.left = 100, .right = 0}},
  };
  for (auto [problem, visibility] : cases) {
    problem.visibility = visibility;
    const plan::BackwardPlan plan = plan_of(problem);
    EXPECT_GT(plan.overlap.spare_sms, 0) << problem.head_dim;
    EXPECT_EQ(plan.blocks + plan.overlap.spare_sms, Machine{}.sms);
    EXPECT_LT(plan.overlap.lead, 0.5);
  }
  EXPECT_EQ(plan_of(dense_problem(1, {4096, 4096}, 8, 1)).overlap.spare_sms, 0) << "all heads run at once";
  EXPECT_EQ(plan_of(dense_problem(1, {1 << 17, 1 << 17}, 32, 32)).overlap.spare_sms, 0) << "too little to hide";
}

TEST(BackwardPlan, NeedsLittleMoreWorkspaceThanDQInFloat32) {
  Attention problem = dense_problem(1, {1 << 20, 1 << 20}, 8, 2);
  problem.visibility.right = 0;
  EXPECT_LE(plan_of(problem).workspace_bytes, float_d_q_bytes(problem) * 11 / 10);
}

TEST(BackwardPlan, DoesNotPadShortSequencesToWholeBlocks) {
  const Attention problem = dense_problem(8200, {2, 2}, 16, 16);
  EXPECT_LE(plan_of(problem).workspace_bytes, 2 * float_d_q_bytes(problem));
}

TEST(BackwardPlan, KeepsThePartsOfTheWorkspaceApart) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem random(seed);
    const Attention& problem = random.attention;
    Backward backward = backward_of(problem);
    backward.d_q = problem.q;
    const plan::BackwardPlan plan = plan::plan_backward(backward, random.machine);
    const BackwardConfig& main = plan.passes.main;
    const size_t centre_slabs = plan.centres_keys ? problem.batch * problem.kv_heads * main.slabs() : 0;
    const size_t summed_blocks = plan.centres_keys && main.sums_rows() ? problem.heads * plan.turns_per_head : 0;
    // In this order, since all before delta is zeroed.
    std::vector<std::pair<size_t, size_t>> parts{
        {plan.main_counter_at, sizeof(Tickets::Counter)},
        {plan.values_counter_at, sizeof(Tickets::Counter)},
        {plan.turns_at, sizeof(u32) * problem.heads * plan.turns_per_head},
        {plan.arrived_at, sizeof(u32) * problem.batch * problem.kv_heads},
        {plan.delta_at, sizeof(float) * plan::query_rows(problem)},
        {plan.centres_at, centre_slabs * kSlabRowBytes},
        {plan.centre_flags_at, centre_slabs * sizeof(u32)},
        {plan.row_sums_at, summed_blocks * main.tiling.rows * sizeof(float)},
        {plan.pairs_at, problem.heads * plan.pairs_per_head * plan.passes.main.slabs() * QuerySums::kPairBytes}};
    if (const int splits = plan.work.splits.value(); splits > 1) {
      parts.emplace_back(plan.d_k_parts_at, sizeof(float) * splits * plan::key_rows(problem) * problem.head_dim);
      parts.emplace_back(plan.d_v_parts_at, sizeof(float) * splits * plan::key_rows(problem) * problem.v_head_dim);
    }
    size_t end = 0;
    for (const auto& [at, bytes] : parts) {
      ASSERT_GE(at, end);
      ASSERT_EQ(at % 16, 0);
      end = at + bytes;
    }
    ASSERT_LE(end, plan.workspace_bytes);
  }
}

TEST(BackwardPlan, CompilesNothingNewForOtherLengthsHeadsOrWindowSizes) {
  for (int seed = 0; seed < 2000; ++seed) {
    const RandomProblem random(seed);
    const Attention& problem = random.attention;
    Attention tiny =
        with_score(dense_problem(1, {1, 1}, 1, 1, problem.head_dim, problem.v_head_dim), plan::score_kind(problem));
    tiny.visibility.left = problem.visibility.left < kOpenSide ? 0 : kOpenSide;
    tiny.visibility.chunk = std::min(problem.visibility.chunk, 1);
    const plan::BackwardPasses passes = plan_of(problem, random.machine).passes;
    const plan::BackwardPasses known = plan::backward_passes(backward_of(tiny), kHopper);
    ASSERT_TRUE(passes.main == known.main && passes.values == known.values) << "seed " << seed;
  }
}

TEST(BackwardPlan, FitsSharedMemoryAndMakesEachGradientOnceForEveryPairOfHeadDims) {
  for (int bits = 0; bits < kScoreKinds; ++bits) {
    for (int dim = 1; dim <= 256; ++dim) {
      for (int v_dim = 1; v_dim <= 256; ++v_dim) {
        const Attention problem = with_score(dense_problem(1, {1, 1}, 1, 1, dim, v_dim), score_numbered(bits));
        const auto [main, values] = plan::backward_passes(backward_of(problem), kHopper);
        const int bytes = std::max(main.shared_bytes(), values.value_or(main).shared_bytes());
        const bool each_once =
            main.for_keys && (values ? values->for_values && !values->for_keys && !main.for_values : main.for_values);
        ASSERT_LE(bytes, kHopper.shared_bytes) << dim << "/" << v_dim << ", score kind " << bits;
        ASSERT_TRUE(each_once) << dim << "/" << v_dim << ", score kind " << bits;
      }
    }
  }
}

TEST(BackwardPlan, RefusesMoreTilesThanAKernelCanNumber) {
  for (const Attention& problem :
       {dense_problem(1 << 20, {1, 1}, 1 << 12, 1 << 12), dense_problem(1, {1, kMaxTokens}, 1024, 1024)}) {
    EXPECT_THAT([&] { plan_of(problem); }, Throws<Failure>(Property(&Failure::status, ONCHIP_UNSUPPORTED)));
  }
}

}  // namespace
}  // namespace onchip::plan_test
