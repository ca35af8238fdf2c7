// The code that is generated for functions, its run-time values, and the workspace that a mask function takes.
#include <gmock/gmock.h>

#include <cstring>

#include "gpu/function/program.hpp"
#include "gpu/plan/backward_plan.hpp"
#include "gpu/plan/forward_call.hpp"
#include "support/plan_random.hpp"
#include "support/sample_functions.hpp"

namespace onchip::function_test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

const function::Program& program_of(const test::SampleFunctions& sample) {
  return function::program_of({sample.score(), sample.mask()});
}

TEST(FunctionProgram, DependsOnStructureAndNotOnValues) {
  test::SampleFunctions sample;
  const function::Program* const first = &program_of(sample);
  sample.real = -3;
  sample.integer = -function::kMostSmallNumber;
  sample.table = tensor(nullptr, ONCHIP_FLOAT32, {1, 5'000'000});
  EXPECT_EQ(&program_of(sample), first);
  EXPECT_THAT(first->code, Not(HasSubstr("floor_quotient")));

  sample.integer = function::kMostSmallNumber + 1;
  EXPECT_THAT(program_of(sample).code, HasSubstr("floor_quotient"));
  sample.integer = 7;
  sample.table = tensor(nullptr, ONCHIP_FLOAT32, {2, int64_t{1} << 30});
  EXPECT_THAT(program_of(sample).code, HasSubstr("load<1, i64>"));
  sample.table = tensor(nullptr, ONCHIP_BFLOAT16, {8, 999});
  EXPECT_NE(program_of(sample).kind.code, first->kind.code);
}

TEST(FunctionProgram, WalksTheBlocksInWhichALoadKeepsItsIndex) {
  test::SampleFunctions sample;
  const auto walk_with = [&](onchip_node index) {
    sample.score_nodes[6] = index;
    return program_of(sample).loads.at(0).load.walk;
  };
  constexpr int kInteger = ONCHIP_VALUE_INTEGER, kScore = 0, kHead = 3, kRow = 4, kKey = 5;
  EXPECT_EQ(walk_with({ONCHIP_OP_SUBTRACT, kInteger, 0, {kRow, kKey}}), function::kAlongDiagonals);
  EXPECT_EQ(walk_with({ONCHIP_OP_ADD, kInteger, 0, {kRow, kHead}}), function::kAlongRows);
  EXPECT_EQ(walk_with({ONCHIP_OP_MULTIPLY, kInteger, 0, {kKey, kHead}}), function::kAlongKeys);
  EXPECT_EQ(walk_with({ONCHIP_OP_ADD, kInteger, 0, {kRow, kKey}}), function::kSingleBlocks);
  EXPECT_EQ(walk_with({ONCHIP_OP_CAST, kInteger, 0, {kScore}}), function::kSingleBlocks);
}

TEST(FunctionProgram, ValuesLieAsKernelsReadThem) {
  const test::SampleFunctions sample;
  Interval summary{};
  Interval* const summaries[] = {&summary};
  const std::vector<std::byte> bytes = function::values_of({sample.score(), sample.mask()}, 0.25F, summaries);
  ASSERT_THAT(program_of(sample).code, HasSubstr("ValuesOf<2, 1, 1, "));
  function::ValuesOf<2, 1, 1, 4> values;
  ASSERT_GE(bytes.size(), sizeof values);
  std::memcpy(&values, bytes.data(), sizeof values);
  EXPECT_THAT(values.tensors[0].strides, testing::ElementsAre(999, 1, 0, 0));
  EXPECT_THAT(values.tensors[1].sizes, testing::ElementsAre(1000, 1, 1, 1));
  EXPECT_EQ(values.tensors[1].summary, &summary);
  EXPECT_EQ(values.integers[0], 7);
  EXPECT_EQ(values.dividers[0].quotient(-8), -2);
  EXPECT_THAT(std::span(values.reals, 3), testing::ElementsAre(0.25F, 0.5F, 0.125F)) << "the host joins the factors";
}

TEST(FunctionProgram, DividersDivideAsPythonDoes) {
  constexpr int kMost = function::kMostSmallOffset, kLargest = function::kMostSmallNumber;
  for (const int divisor : {0, 1, -1, 2, -3, 7, 64, -129, kLargest, 1 - kLargest}) {
    const function::Divider divider = function::Divider::of(divisor);
    for (const int x : {0, 1, -1, 6, -7, 128, -129, 1'000'003, kMost, -kMost}) {
      const i64 quotient = floor_quotient(x, divisor);
      EXPECT_EQ(divider.quotient(x), quotient) << x << " // " << divisor;
      EXPECT_EQ(divider.remainder(x), floor_remainder(x, divisor, quotient)) << x << " % " << divisor;
    }
  }
}

TEST(FunctionProgram, AMaskTakesBoundedWorkspaceAtAnyLength) {
  const test::SampleFunctions sample;
  const Machine machine{.arch = &kHopper};
  for (const int tokens : {1 << 16, 1 << 20, 1 << 24}) {
    const Attention plain = plan_test::dense_problem(1, {tokens, tokens}, 1, 1, 128, 128);
    Attention masked = plain;
    masked.mask_mod = sample.mask();
    const auto bytes = [&](const Attention& problem) {
      return max(plan::plan_forward_call(problem, machine).workspace_bytes,
                 plan::plan_backward(plan_test::backward_of(problem), machine).workspace_bytes);
    };
    EXPECT_LT(bytes(masked), bytes(plain) + (140 << 20)) << tokens;
    EXPECT_LT(plan::plan_forward_call(masked, machine).workspace_bytes, 140U << 20) << tokens;
  }
}

}  // namespace
}  // namespace onchip::function_test
