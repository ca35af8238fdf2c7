#include "support/cpu_fixture.hpp"

namespace onchip::cpu_test {
namespace {

using CpuBackward = CpuTest;
INSTANTIATE_TEST_SUITE_P(Isa, CpuBackward, instruction_sets(), name_of);

double loss_of(const Case& problem) {
  const Reference reference(problem);
  double loss = 0;
  problem.out.for_each([&](Index index) { loss += reference.out[index] * problem.d_out.get(index); });
  problem.lse.for_each([&](Index index) { loss += reference.lse[index] * problem.d_lse.get(index); });
  return loss;
}

// With the same numbers in a float32 `out`, which the backward pass takes as exact.
Case with_float32_out(const Case& problem) {
  Case wide = problem;
  wide.out = Tensor(problem.out.shape(), ONCHIP_FLOAT32, problem.options.layout);
  problem.out.for_each([&](Index index) { wide.out.set(index, problem.out.get(index)); });
  return wide;
}

// The reference's gradients follow from the case's `out`, so this gives it one that was never rounded to 16 bits.
Expected exact_d_q(const Case& problem, const cpu::TileOps& ops) {
  Case wide = with_float32_out(problem);
  cpu::forward(wide.forward(), ops);
  return Reference(wide).d_q;
}

// A row of dQ is exact, or keeps the rounding of `out` if that is at most one epsilon of its norm.
Expected allowed_d_q(const Case& problem, const Expected& uncorrected, const cpu::TileOps& ops) {
  const Expected exact = exact_d_q(problem, ops);
  Expected allowed = exact;
  const double epsilon = std::ldexp(1, -fraction_bits(problem.out.dtype()));
  problem.d_q.for_each([&](Index index) {
    double norm = 0;
    double error = 0;
    for (Index at = {index[0], index[1], index[2], 0}; at[3] < problem.d_q.shape()[3]; ++at[3]) {
      norm = std::hypot(norm, uncorrected[at]);
      error = std::hypot(error, uncorrected[at] - exact[at]);
    }
    const double got = problem.d_q.get(index);
    if (error <= epsilon * norm && std::abs(got - uncorrected[index]) < std::abs(got - exact[index])) {
      allowed[index] = uncorrected[index];
    }
  });
  return allowed;
}

// The other tests trust the reference's formulas for gradients; this one does not.
TEST_P(CpuBackward, MatchesFiniteDifferences) {
  Case problem({.queries = 5,
                .keys = 6,
                .dim = 3,
                .v_dim = 2,
                .visibility = kCausal,
                .softcap = 1,
                .alibi = true,
                .sinks = true,
                .dropout = 0.3F});
  run_both(problem);
  const auto check = [&](Tensor& input, const Tensor& gradient) {
    constexpr double kStep = 1.0 / 256;
    input.for_each([&](Index index) {
      const double value = input.get(index);
      input.set(index, value + kStep);
      const double above = loss_of(problem);
      input.set(index, value - kStep);
      EXPECT_NEAR(gradient.get(index), (above - loss_of(problem)) / (2 * kStep), 1e-4);
      input.set(index, value);
    });
  };
  check(problem.q, problem.d_q);
  check(problem.k, problem.d_k);
  check(problem.v, problem.d_v);
  check(problem.sinks, problem.d_sinks);
}

TEST_P(CpuBackward, MatchesTheReferenceOnRandomProblems) {
  for (int seed = 1000; seed < 1080; ++seed) {
    SCOPED_TRACE(seed);
    Case problem(random_options(seed));
    with_threads(seed % 2 == 0 ? 1 : 6, [&] {
      if (problem.out.dtype() == ONCHIP_FLOAT32) return check_backward(problem);
      // The reference keeps the rounding of `out` in dQ. So does the library, if it cannot know of it.
      run_both(problem);
      Case wide = with_float32_out(problem);
      cpu::backward(wide.backward(), ops());
      const Reference reference(problem);
      EXPECT_TRUE(is_close(wide.d_q, reference.d_q, 1e-4));
      EXPECT_TRUE(is_close(problem.d_q, allowed_d_q(problem, reference.d_q, ops()), 1e-4));
      EXPECT_TRUE(is_close(problem.d_k, reference.d_k, 1e-4));
      EXPECT_TRUE(is_close(problem.d_v, reference.d_v, 1e-4));
      EXPECT_TRUE(!problem.options.sinks || is_close(problem.d_sinks, reference.d_sinks, 1e-4));
    });
  }
}

TEST_P(CpuBackward, TakesLargeHeadsInSeveralBlocks) {
  for (const auto& [dim, v_dim] : {std::pair{192, 128}, {256, 256}}) {
    Case problem({.queries = 330, .keys = 20, .dim = dim, .v_dim = v_dim, .scale = 0.06F});
    with_threads(1, [&] { check_backward(problem); });
  }
}

TEST_P(CpuBackward, TakesEmptyProblems) {
  for (const Options& options :
       {Options{.queries = 5, .sinks = true}, Options{.keys = 5, .sinks = true},
        Options{.batch = 0, .queries = 5, .keys = 5, .sinks = true}, Options{.queries = 5, .keys = 5, .heads = 0}}) {
    Case problem(options);
    check_backward(problem);
  }
}

TEST_P(CpuBackward, GivesUnmatchedTokensZeroGradients) {
  Case problem({.queries = 150,
                .keys = 270,
                .cu_seqlens_q = {0, 0, 0, 130, 135},
                .cu_seqlens_k = {0, 0, 1, 258, 258},
                .sinks = true});
  for (Tensor* input : {&problem.q, &problem.d_out}) input->fill_tokens({135, 150}, kNan);
  for (Tensor* input : {&problem.k, &problem.v}) input->fill_tokens({258, 270}, kNan);
  check_backward(problem);
  EXPECT_EQ(problem.d_k.get({}), 0);
  EXPECT_EQ(problem.d_q.get({0, 130, 0, 0}), 0);
}

TEST_P(CpuBackward, TakesLogitsFarBelowZero) {
  Case problem({.queries = 65, .keys = 65, .scale = 0.5F});
  std::mt19937 random(2);
  problem.q.randomise(random, 3.9, 4.1);
  problem.k.randomise(random, -4.1, -3.9);
  check_backward(problem, 5e-4);
}

TEST_P(CpuBackward, DifferentiatesTheLseAlone) {
  Case problem({.queries = 20, .keys = 30});
  problem.d_out.fill(0);
  problem.d_lse.fill(1);
  check_backward(problem);
  EXPECT_NE(problem.d_q.get({}), 0);
}

TEST_P(CpuBackward, ReadsAnExpandedOutputGradient) {
  Case problem({.batch = 2, .queries = 20, .keys = 30});
  for (int side = 0; side < 4; ++side) {
    problem.d_out.expand(side);
    check_backward(problem);
  }
}

TEST_P(CpuBackward, WritesAnySubsetOfGradients) {
  const Case blank({.queries = 100, .keys = 200, .visibility = kCausal, .sinks = true});
  Case all = blank;
  run_both(all);
  const std::array gradients = {std::pair{&Case::d_q, &Backward::d_q}, std::pair{&Case::d_k, &Backward::d_k},
                                std::pair{&Case::d_v, &Backward::d_v}, std::pair{&Case::d_sinks, &Backward::d_sinks}};
  for (int subset = 0; subset < 16; ++subset) {
    const auto wanted = [&](int bit) { return (subset >> bit & 1) != 0; };
    Case some = blank;
    run_forward(some);
    Backward call = some.backward();
    for (int bit = 0; bit < 4; ++bit) {
      if (!wanted(bit)) call.*gradients[bit].second = {};
    }
    cpu::backward(call, ops());
    for (int bit = 0; bit < 4; ++bit) {
      const auto tensor = gradients[bit].first;
      EXPECT_EQ((some.*tensor).bytes(), ((wanted(bit) ? all : blank).*tensor).bytes()) << subset;
    }
  }
}

TEST_P(CpuBackward, AccumulatesOverPartsOfTheKeys) {
  Case problem({.queries = 70, .keys = 150, .sinks = true});
  run_forward(problem);
  for (Tensor* gradient : {&problem.d_q, &problem.d_k, &problem.d_v, &problem.d_sinks}) gradient->fill(1);
  for (const Range keys : {Range{0, 40}, Range{40, 150}}) {
    Backward call = problem.backward();
    call.accumulate = true;
    call.forward.kv_tokens = keys.size();
    for (View* view : {&call.forward.k, &call.forward.v, &call.d_k, &call.d_v}) {
      view->data = static_cast<float*>(view->data) + keys.begin * view->token_stride;
    }
    if (keys.begin > 0) call.d_sinks = {};
    cpu::backward(call, ops());
  }
  const auto is_one_more = [](const Tensor& gradient, Expected expected) {
    gradient.for_each([&](Index index) { expected[index] += 1; });
    return is_close(gradient, expected, 1e-4);
  };
  const Reference reference(problem);
  EXPECT_TRUE(is_one_more(problem.d_q, reference.d_q));
  EXPECT_TRUE(is_one_more(problem.d_k, reference.d_k));
  EXPECT_TRUE(is_one_more(problem.d_v, reference.d_v));
  EXPECT_TRUE(is_one_more(problem.d_sinks, reference.d_sinks));
}

TEST_P(CpuBackward, SpreadsNanOnlyAlongVisiblePairs) {
  for (Tensor Case::*input : {&Case::q, &Case::k, &Case::v, &Case::d_out}) {
    Case problem({.queries = 110, .keys = 110, .visibility = {.left = 10, .right = 0}});
    (problem.*input).set({0, 60, 0, 3}, kNan);
    check_backward(problem);
    EXPECT_TRUE(std::isnan(problem.d_k.get({0, 60, 0, 3})));
    EXPECT_TRUE(std::isfinite(problem.d_k.get({0, 49, 0, 3})));
  }
}

TEST_P(CpuBackward, IgnoresARowWhoseScoresAreAllMinusInfinity) {
  Case problem({.queries = 30, .keys = 30});
  std::mt19937 random(2);
  problem.k.randomise(random, 0.5, 2);
  problem.q.fill_tokens({10, 11}, -kInf);
  problem.d_out.fill_tokens({10, 11}, kNan);
  check_backward(problem);
  EXPECT_EQ(problem.d_q.get({0, 10, 0, 0}), 0);
}

TEST_P(CpuBackward, TakesManyTinySequences) {
  Case problem({.batch = 8200, .queries = 2, .keys = 2, .heads = 16, .kv_heads = 4, .dim = 2, .v_dim = 2});
  check_backward(problem);
}

TEST_P(CpuBackward, GivesTheSameBitsOnAnyNumberOfThreads) {
  Case one({.queries = 700, .keys = 650, .heads = 5, .visibility = {.left = 300, .right = 0}, .sinks = true});
  Case many = one;
  with_threads(1, [&] { run_both(one); });
  with_threads(7, [&] { run_both(many); });
  for (Tensor Case::*gradient : {&Case::d_q, &Case::d_k, &Case::d_v, &Case::d_sinks}) {
    EXPECT_EQ((one.*gradient).bytes(), (many.*gradient).bytes());
  }
}

TEST_P(CpuBackward, CorrectsForARoundedOutputAlikeOnAnyNumberOfThreads) {
  // Some rows need the correction and others do not.
  for (const bool sinks : {false, true}) {
    Case one({.queries = 300,
              .keys = 420,
              .visibility = {.left = 250, .right = 0},
              .sinks = sinks,
              .dtype = ONCHIP_BFLOAT16,
              .result_dtype = ONCHIP_BFLOAT16});
    std::mt19937 random(2);
    for (Tensor* input : {&one.k, &one.v}) input->randomise(random, 7, 9);
    Case many = one;
    with_threads(1, [&] { run_both(one); });
    with_threads(7, [&] { run_both(many); });
    EXPECT_TRUE(is_close(one.d_q, allowed_d_q(one, Reference(one).d_q, ops()), 1e-3));
    EXPECT_EQ(one.d_q.bytes(), many.d_q.bytes());
  }
}

TEST_P(CpuBackward, SumsTheBiasGradientAlikeOnAnyNumberOfThreads) {
  Case problem({.batch = 2, .queries = 110, .keys = 400, .heads = 2});
  Tensor bias({1, 110, 1, 400});
  std::mt19937 random(2);
  bias.randomise(random);
  const auto gradient_on = [&](int threads) {
    Tensor d_bias(bias.shape());
    Backward call = problem.backward();
    call.forward.bias = bias.view();
    call.d_bias = d_bias.view();
    with_threads(threads, [&] {
      cpu::forward(call.forward, ops());
      cpu::backward(call, ops());
    });
    return d_bias;
  };
  const Tensor alone = gradient_on(1);
  EXPECT_EQ(alone.bytes(), gradient_on(7).bytes());
  // The gradients of a row's scores add up to that of its LSE.
  Expected row_sums({1, 110, 1, 1});
  alone.for_each([&](Index index) { row_sums[{0, index[1], 0, 0}] += alone.get(index); });
  problem.d_lse.for_each([&](Index index) { row_sums[{0, index[1], 0, 0}] -= problem.d_lse.get(index); });
  for (int token = 0; token < 110; ++token) EXPECT_NEAR((row_sums[{0, token, 0, 0}]), 0, 1e-4);
}

// Python reaches only the widest instruction set.
TEST_P(CpuBackward, HidesKeysByMaskAndBiasAsAWindowDoes) {
  const Options options = {.queries = 70, .keys = 230, .visibility = {.left = 110, .right = 3}};
  Case masked(options);
  masked.k.fill_tokens({60, 61}, kNan);
  std::vector<uint8_t> mask(70 * 230);
  Tensor bias({1, 70, 1, 230});
  bias.for_each([&](Index index) {
    const Range keys = options.visibility.keys_of(index[1], {70, 230});
    mask[index[1] * 230 + index[3]] = index[3] < keys.end ? 1 << index[3] % 8 : 0;
    bias.set(index, index[3] < keys.begin ? -kInf : 0);
  });
  Backward call = masked.backward();
  call.forward.visibility = {};
  call.forward.mask = {mask.data(), ONCHIP_BOOL, 0, 230, 0, 1};
  call.forward.bias = bias.view();
  cpu::forward(call.forward, ops());
  cpu::backward(call, ops());
  const Reference reference(masked);
  EXPECT_TRUE(is_close(masked.out, reference.out, 1e-5));
  EXPECT_TRUE(is_close(masked.d_q, reference.d_q, 1e-4));
  EXPECT_TRUE(is_close(masked.d_k, reference.d_k, 1e-4));
  EXPECT_TRUE(is_close(masked.d_v, reference.d_v, 1e-4));
}

}  // namespace
}  // namespace onchip::cpu_test
