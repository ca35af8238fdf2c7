#include "api/checks.hpp"
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class BackwardChecks : public WithValidCall {
 protected:
  BackwardChecks() {
    backward_.d_out = zeros({2, 3, 4, 16});
    backward_.d_q = zeros({2, 3, 4, 8});
    backward_.d_k = zeros({2, 5, 2, 8}, ONCHIP_FLOAT32);
  }

  onchip_status run_backward() { return onchip_backward(&backward_, nullptr, 0, nullptr); }

  BackwardArgs backward_{args_};
};

TEST_F(BackwardChecks, NeedsTheForwardCallAndItsLse) {
  EXPECT_EQ(run_backward(), ONCHIP_OK);
  args_.lse = {};
  EXPECT_TRUE(refused(run_backward(), "lse is missing"));
  backward_.forward = nullptr;
  EXPECT_TRUE(refused(run_backward(), "forward is null"));
}

TEST_F(BackwardChecks, RefusesGradientsThatDoNotFit) {
  backward_.d_v = zeros({2, 5, 2, 8});
  EXPECT_TRUE(refused(run_backward(), "d_v has shape [2, 5, 2, 8]; it must have shape [2, 5, 2, 16]"));
  backward_.d_out.dtype = ONCHIP_FLOAT32;
  EXPECT_TRUE(refused(run_backward(), "d_out has dtype float32; it must be bfloat16"));
  backward_.d_sinks = zeros({4}, ONCHIP_FLOAT32);
  EXPECT_TRUE(refused(run_backward(), "d_sinks is given without sinks"));
}

TEST_F(BackwardChecks, AccumulatesOnlyIntoFloat32) {
  backward_.accumulate = 1;
  EXPECT_TRUE(refused(run_backward(), "d_q has dtype bfloat16; it must be float32 when accumulate is set"));
  backward_.d_q.dtype = ONCHIP_FLOAT32;
  EXPECT_EQ(run_backward(), ONCHIP_OK);
}

TEST_F(BackwardChecks, GradientsMayInterleaveButNotOverlap) {
  backward_.d_k = backward_.d_v = zeros({2, 5, 2, 24});
  backward_.d_k.shape[3] = 8;
  backward_.d_v.shape[3] = 16;
  EXPECT_TRUE(refused(run_backward(), "overlaps d_k"));
  shift(backward_.d_v, 16);
  EXPECT_EQ(run_backward(), ONCHIP_OK);
  backward_.d_q.data = args_.out.data;
  EXPECT_TRUE(refused(run_backward(), "overlaps out"));
}

TEST_F(BackwardChecks, OnAGpuDOutMustBeReadableButOutNeedNot) {
  move_to_gpu();
  backward_.d_out.device = backward_.d_q.device = backward_.d_k.device = 0;
  args_.out.strides[3] = 0;
  EXPECT_EQ(api::check(&backward_, api::Purpose::kRun).forward.out.dim_stride, 0);
  backward_.d_out.strides[3] = 0;
  EXPECT_TRUE(refused(run_backward(), "d_out has address", ONCHIP_UNREADABLE_LAYOUT));
}

}  // namespace
}  // namespace onchip::test
