#include "api/checks.hpp"
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

using MaskChecks = WithValidCall;

std::vector<int64_t> score_strides(const View& view) {
  return {view.batch_stride, view.head_stride, view.token_stride, view.dim_stride};
}

TEST_F(MaskChecks, AnySideMayBeBroadcastAndAnyLayoutServesAGpu) {
  args_.mask = zeros({2, 1, 3, 5}, ONCHIP_BOOL);
  args_.bias = zeros({1, 4, 3, 1});
  shift(args_.mask, 1);
  shift(args_.bias, 2);
  move_to_gpu();
  args_.mask.device = args_.bias.device = 0;
  const Attention problem = api::check(&args_, api::Purpose::kRun);
  EXPECT_EQ(score_strides(problem.mask), (std::vector<int64_t>{15, 0, 5, 1}));
  EXPECT_EQ(score_strides(problem.bias), (std::vector<int64_t>{0, 3, 1, 0}));
}

TEST_F(MaskChecks, RefusesShapesTypesAndPackedBatches) {
  EXPECT_TRUE(refused(run_with(args_.mask, zeros({1, 2, 3, 5}, ONCHIP_BOOL)), "it must have shape [1, 4, 3, 5]"));
  EXPECT_TRUE(refused(run_with(args_.bias, zeros({3, 5})), "bias has shape [3, 5]; it must have shape [2, 4, 3, 5]"));
  EXPECT_TRUE(refused(run_with(args_.mask, zeros({1, 1, 3, 5})), "it must be bool or prepared_mask"));
  EXPECT_TRUE(refused(run_with(args_.bias, zeros({1, 1, 3, 5}, ONCHIP_FLOAT16)), "it must be float32 or bfloat16"));
  pack({0, 6}, {0, 10});
  EXPECT_TRUE(refused(run_with(args_.mask, zeros({1, 1, 6, 10}, ONCHIP_BOOL)), "a packed batch takes no mask"));
  EXPECT_TRUE(refused(run_with(args_.bias, zeros({1, 1, 6, 10})), "a packed batch takes no bias"));
}

TEST_F(MaskChecks, APreparedMaskKeepsItsShapeAndOwnsItsBytes) {
  onchip_tensor mask = zeros({2, 1, 1, 5}, ONCHIP_BOOL);
  const auto bytes = static_cast<int64_t>(prepared_mask_size(mask));
  void* const prepared = zeros({bytes}).data;
  args_.mask = prepare_mask(mask, prepared);
  args_.mask.strides[0] = 0;
  EXPECT_EQ(score_strides(api::check(&args_, api::Purpose::kRun).mask), (std::vector<int64_t>{1, 0, 0, 1}));
  ASSERT_EQ(run(), ONCHIP_OK);
  EXPECT_EQ(*static_cast<float*>(args_.lse.data), -INFINITY);
  EXPECT_TRUE(refused(run_with(args_.lse.data, static_cast<char*>(prepared) + bytes - 4), "overlaps mask"));
  EXPECT_TRUE(refused(run_with(args_.mask.data, nullptr), "mask has address 0x0"));
}

TEST_F(MaskChecks, PreparingRefusesBadArguments) {
  const auto prepare = [](onchip_tensor mask, void* to) { return onchip_prepare_mask(&mask, to, nullptr); };
  const onchip_tensor mask = zeros({2, 1, 3, 5}, ONCHIP_BOOL);
  EXPECT_TRUE(refused(onchip_prepare_mask(nullptr, nullptr, nullptr), "mask is null"));
  EXPECT_TRUE(refused(onchip_prepared_mask_bytes(&mask, nullptr), "bytes is null"));
  EXPECT_TRUE(refused(prepare(mask, nullptr), "prepared has address 0x0"));
  EXPECT_TRUE(refused(prepare(mask, mask.data), "overlaps mask"));
  EXPECT_TRUE(refused(prepare(zeros({3, 5}, ONCHIP_BOOL), nullptr), "it must have rank 4"));
  EXPECT_TRUE(refused(prepare(zeros({1, 1, 3, 5}), nullptr), "mask has dtype bfloat16; it must be bool"));
  EXPECT_TRUE(refused(prepare(tensor(mask.data, ONCHIP_BOOL, {1, 1, 1 << 23, 1 << 22}), nullptr), "at most 2^44"));
  EXPECT_EQ(prepare(tensor(nullptr, ONCHIP_BOOL, {2, 1, 0, 5}), nullptr), ONCHIP_OK);
}

TEST_F(MaskChecks, DBiasHasTheShapeOfBiasAndMemoryOfItsOwn) {
  BackwardArgs gradients(args_);
  const auto run_with_d_bias = [&](onchip_tensor d_bias) {
    gradients.d_bias = d_bias;
    return onchip_backward(&gradients, nullptr, 0, nullptr);
  };
  gradients.d_out = zeros({2, 3, 4, 16});
  onchip_tensor d_bias = zeros({2, 1, 3, 5});
  EXPECT_TRUE(refused(run_with_d_bias(d_bias), "d_bias is given without bias"));
  args_.bias = zeros({2, 1, 3, 5});
  args_.bias.strides[0] = 0;
  EXPECT_EQ(run_with_d_bias(d_bias), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with_d_bias(zeros({1, 1, 3, 5})), "it must have shape [2, 1, 3, 5]: the shape of bias"));
  EXPECT_TRUE(refused(run_with_d_bias(args_.bias), "overlaps itself"));
  gradients.accumulate = 1;
  EXPECT_TRUE(refused(run_with_d_bias(d_bias), "d_bias has dtype bfloat16; it must be float32 when accumulate"));
}

TEST_F(MaskChecks, AnEmptyDBiasIsNotTakenForABroadcastOne) {
  args_.k.shape[1] = args_.v.shape[1] = 0;
  BackwardArgs gradients(args_);
  gradients.d_out = zeros({2, 3, 4, 16});
  args_.bias = gradients.d_bias = tensor(nullptr, ONCHIP_FLOAT32, {2, 4, 3, 0});
  EXPECT_FALSE(api::check(&gradients, api::Purpose::kRun).d_bias.present());
}

}  // namespace
}  // namespace onchip::test
