#include <sys/mman.h>

#include "support/cpu_fixture.hpp"

namespace onchip::cpu_test {
namespace {

using CpuForward = CpuTest;
INSTANTIATE_TEST_SUITE_P(Isa, CpuForward, instruction_sets(), name_of);

TEST_P(CpuForward, MatchesTheReferenceOnRandomProblems) {
  for (int seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    Case problem(random_options(seed));
    check_forward(problem);
  }
}

TEST_P(CpuForward, IsAccurateUnderAnySoftcapInBothPasses) {
  using Float = std::numeric_limits<float>;
  for (const float softcap :
       {Float::min(), 1e-30F, 1e-6F, 1.0F, 3e3F, 1e5F, 1e20F, 1e36F, 1e37F, 1e38F, Float::max()}) {
    SCOPED_TRACE(softcap);
    Case problem({.queries = 50, .keys = 110, .softcap = softcap});
    check_forward(problem);
    check_backward(problem);
  }
}

TEST_P(CpuForward, TakesLargeHeads) {
  for (const auto& [dim, v_dim] : {std::pair{128, 128}, {192, 128}, {256, 256}, {255, 241}}) {
    Case problem({.queries = 26, .keys = 100, .dim = dim, .v_dim = v_dim, .scale = 0.08F});
    check_forward(problem);
  }
}

TEST_P(CpuForward, TakesEmptyProblems) {
  for (const Options& options :
       {Options{.queries = 5}, Options{.keys = 5}, Options{.queries = 5, .sinks = true},
        Options{.batch = 0, .queries = 5, .keys = 5}, Options{.queries = 5, .keys = 5, .heads = 0, .kv_heads = 0},
        Options{.queries = 5, .keys = 5, .cu_seqlens_q = {0}, .cu_seqlens_k = {0}}}) {
    Case problem(options);
    check_forward(problem);
  }
}

TEST_P(CpuForward, KeepsPackedSequencesApartAndZeroesPadding) {
  Case problem({.queries = 160, .keys = 160, .cu_seqlens_q = {0, 50, 50, 130}, .cu_seqlens_k = {0, 50, 50, 130}});
  problem.v.fill_tokens({50, 160}, kNan);
  problem.q.fill_tokens({130, 160}, kNan);
  check_forward(problem);
  EXPECT_TRUE(std::isfinite(problem.out.get({0, 49, 0, 0})));
  EXPECT_EQ(problem.out.get({0, 130, 0, 0}), 0);
}

TEST_P(CpuForward, GivesZeroToRowsBeforeTheirWindowReachesAKey) {
  Case problem({.queries = 200, .keys = 8, .visibility = {.right = 16}});
  check_forward(problem);
  EXPECT_EQ(problem.lse.get({0, 175, 0, 0}), -kInf);
  EXPECT_TRUE(std::isfinite(problem.lse.get({0, 176, 0, 0})));
}

TEST_P(CpuForward, GivesTheValueOfALoneKeyWithAHugeScore) {
  Case problem({.queries = 1, .keys = 1, .heads = 1, .dim = 128, .scale = 0.0883883F});
  problem.q.fill(49152);
  problem.k.fill(49152);
  run_forward(problem);
  EXPECT_EQ(problem.out.bytes(), problem.v.bytes());
}

TEST_P(CpuForward, WeighsSplitKeysRightlyUnderHugeScores) {
  Case problem({.queries = 20, .keys = 2500, .visibility = kCausal, .scale = 0.3F});
  problem.q.fill(49152);
  problem.k.fill(49152);
  check_forward(problem);
}

TEST_P(CpuForward, TreatsSpecialValuesAsTheReferenceDoes) {
  for (const double special : {kNan, kInf, -kInf}) {
    for (Tensor Case::*input : {&Case::q, &Case::k, &Case::v}) {
      for (const float softcap : {0.0F, 3.0F}) {
        Case problem({.queries = 110, .keys = 110, .visibility = {.left = 30, .right = 0}, .softcap = softcap});
        (problem.*input).set({0, 0, 0, 3}, special);
        (problem.*input).set({0, 70, 0, 5}, special);
        check_forward(problem);
      }
    }
  }
}

TEST_P(CpuForward, LetsAHiddenKeyChangeNoBit) {
  Case clean({.queries = 110, .keys = 110, .visibility = kCausal});
  Case dirty = clean;
  dirty.k.fill_tokens({100, 110}, kInf);
  dirty.v.fill_tokens({100, 110}, kNan);
  run_forward(clean);
  run_forward(dirty);
  clean.out.fill_tokens({100, 110}, 0);
  dirty.out.fill_tokens({100, 110}, 0);
  EXPECT_EQ(clean.out.bytes(), dirty.out.bytes());
}

TEST_P(CpuForward, TreatsScoresOfMinusInfinityAsNoKeys) {
  for (const bool sinks : {false, true}) {
    for (const int keys : {20, 2000}) {
      Case problem({.queries = 9, .keys = keys, .sinks = sinks});
      problem.q.fill(1);
      problem.k.fill_tokens({0, keys * 3 / 4}, -kInf);
      check_forward(problem);
      problem.k.fill(-kInf);
      problem.v.fill(kNan);
      check_forward(problem);
      EXPECT_EQ(problem.out.get({}), 0);
    }
  }
}

TEST_P(CpuForward, TakesExtremeSinks) {
  Case problem({.queries = 30, .keys = 20, .heads = 3, .visibility = kCausal, .sinks = true});
  problem.sinks.set({0, 0, 0, 0}, -kInf);
  problem.sinks.set({0, 0, 1, 0}, 1e4);
  problem.sinks.set({0, 0, 2, 0}, -1e4);
  check_forward(problem);
}

TEST_P(CpuForward, JoinsKeysThatWereSplit) {
  for (const int queries : {1, 40}) {
    Case problem({.queries = queries,
                  .keys = 4000,
                  .visibility = {.left = 3300, .right = 0},
                  .alibi = true,
                  .sinks = true,
                  .dropout = 0.2F});
    problem.slopes.fill(1e-3);
    with_threads(5, [&] { check_forward(problem); });
    problem.k.set({0, 1000, 0, 0}, kNan);
    check_forward(problem);
  }
}

TEST_P(CpuForward, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const auto& [queries, keys] : {std::pair{700, 700}, {60, 5000}}) {
    Case one({.queries = queries, .keys = keys, .heads = 3, .visibility = {.left = 4000, .right = 0}});
    Case many = one;
    with_threads(1, [&] { run_forward(one); });
    with_threads(7, [&] { run_forward(many); });
    EXPECT_EQ(one.out.bytes(), many.out.bytes());
    EXPECT_EQ(one.lse.bytes(), many.lse.bytes());
  }
}

TEST_P(CpuForward, ReadsExpandedTensors) {
  for (int side = 0; side < 4; ++side) {
    Case problem({.batch = 2, .queries = 20, .keys = 30, .heads = 2, .kv_heads = 2});
    for (Tensor* input : {&problem.q, &problem.k, &problem.v}) input->expand(side);
    check_forward(problem);
  }
}

TEST_P(CpuForward, ReadsRowsThatLieGigabytesApart) {
  constexpr int64_t kStride = (int64_t{1} << 29) + 64;
  constexpr size_t kBytes = 6 * kStride * sizeof(uint16_t);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "no address space for a sparse tensor";
  Case problem({.queries = 6, .keys = 6, .heads = 1, .dtype = ONCHIP_BFLOAT16});
  problem.k = problem.v = problem.q;
  for (int token = 0; token < 6; ++token) {
    std::memcpy(static_cast<uint16_t*>(memory) + token * kStride, &problem.q.bytes()[token * 32], 32);
  }
  Attention sparse = problem.forward();
  sparse.q = sparse.k = sparse.v = {memory, ONCHIP_BFLOAT16, 0, kStride, 0, 1};
  cpu::forward(sparse, ops());
  munmap(memory, kBytes);
  EXPECT_TRUE(is_close(problem.out, Reference(problem).out, 1e-5));
}

TEST_P(CpuForward, PrefersTheSeedTensorAndNeedsNoLse) {
  Case problem({.queries = 20, .keys = 20, .dropout = 0.5F});
  uint64_t seed = kDropoutSeed;
  Attention call = problem.forward();
  call.lse = {};
  call.dropout_seed = 0;
  call.dropout_seed_tensor = {&seed, ONCHIP_INT64};
  cpu::forward(call, ops());
  EXPECT_TRUE(is_close(problem.out, Reference(problem).out, 1e-5));
}

}  // namespace
}  // namespace onchip::cpu_test
