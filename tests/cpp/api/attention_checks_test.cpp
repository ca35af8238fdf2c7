#include <cmath>
#include <thread>

#include "api/checks.hpp"
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class AttentionChecks : public WithValidCall {
 protected:
  Attention checked(api::Purpose purpose = api::Purpose::kRun) { return api::check(&args_, purpose); }
};

TEST_F(AttentionChecks, NormalisesSizesAndStrides) {
  args_.alibi_slopes = zeros({4}, ONCHIP_FLOAT32);
  args_.k = zeros({2, 5, 1, 8});
  args_.v = zeros({2, 5, 1, 16});
  const Attention problem = checked();
  const auto strides = [](const View& view) {
    return std::vector<int64_t>{view.batch_stride, view.token_stride, view.head_stride, view.dim_stride};
  };
  EXPECT_EQ((std::vector{problem.batch, problem.q_tokens, problem.kv_tokens, problem.heads, problem.kv_heads,
                         problem.head_dim, problem.v_head_dim, problem.max_q_len, problem.max_kv_len}),
            (std::vector{2, 3, 5, 4, 1, 8, 16, 3, 5}));
  EXPECT_EQ(strides(problem.q), (std::vector<int64_t>{96, 32, 8, 1}));
  EXPECT_EQ(strides(problem.k), (std::vector<int64_t>{40, 8, 0, 1}));
  EXPECT_EQ(strides(problem.lse), (std::vector<int64_t>{12, 1, 3, 0}));
  EXPECT_EQ(strides(problem.alibi_slopes), (std::vector<int64_t>{0, 0, 1, 0}));
  EXPECT_FLOAT_EQ(problem.scale, 1 / std::sqrt(8.0F));
  EXPECT_FALSE(problem.sinks.present());
}

TEST_F(AttentionChecks, ClampsOptions) {
  pack({0, 2, 2, 6}, {0, 1, 4, 9});
  args_.max_seqlen_q = 4;
  args_.max_seqlen_k = args_.window_left = args_.chunk = args_.max_multiprocessors = INT64_MAX;
  args_.window_right = 7;
  args_.dropout = 1 - 1e-12;
  EXPECT_EQ(checked().visibility.right, 7);
  args_.causal = 1;
  const Attention problem = checked();
  EXPECT_EQ((std::vector{problem.batch, problem.max_q_len, problem.max_kv_len}), (std::vector{3, 4, 10}));
  EXPECT_EQ((std::vector{problem.visibility.left, problem.visibility.right, problem.visibility.chunk}),
            (std::vector{kOpenSide, 0, kMaxTokens}));
  EXPECT_LT(problem.dropout, 1.0F);
  EXPECT_EQ(problem.max_multiprocessors, INT32_MAX);
}

TEST_F(AttentionChecks, RefusesShapes) {
  EXPECT_TRUE(refused(run_with(args_.q.rank, 3), "q has shape [2, 3, 4]; it must have rank 4"));
  EXPECT_TRUE(refused(run_with(args_.v.rank, 99), "v has rank 99"));
  EXPECT_TRUE(refused(run_with(args_.q.shape[3], 577), "head dim is 577 and must be from 1 to 576"));
  EXPECT_TRUE(refused(run_with(args_.v.shape[3], 0), "head dim is 0"));
  EXPECT_TRUE(refused(run_with(args_.q.shape[0], -1), "batch size is -1"));
  EXPECT_TRUE(refused(run_with(args_.k.shape[1], kMaxTokens + 1), "number of tokens is 536870912"));
  EXPECT_TRUE(refused(run_with(args_.k.shape[2], 0), "number of heads is 0"));
  EXPECT_TRUE(refused(run_with(args_.k.shape[2], 3), "q has 4 heads; that must be a multiple of the 3 heads of k"));
  EXPECT_TRUE(refused(run_with(args_.k.shape[3], 4), "k has shape [2, 5, 2, 4]; it must have shape [2, 5, 2, 8]"));
  EXPECT_TRUE(refused(run_with(args_.v.shape[1], 4), "v has shape [2, 4, 2, 16]; it must have shape [2, 5, 2, 16]"));
  EXPECT_TRUE(refused(run_with(args_.out, onchip_tensor{}), "out is missing; it must have shape [2, 3, 4, 16]"));
  EXPECT_TRUE(refused(run_with(args_.lse, zeros({2, 3, 4}, ONCHIP_FLOAT32)), "it must have shape [2, 4, 3]"));
  EXPECT_TRUE(refused(run_with(args_.sinks, zeros({2}, ONCHIP_FLOAT32)), "sinks has shape [2]"));
  EXPECT_TRUE(refused(run_with(args_.alibi_slopes, zeros({3, 4}, ONCHIP_FLOAT32)), "it must have shape [2, 4]"));
  EXPECT_EQ(run(), ONCHIP_OK);
}

TEST_F(AttentionChecks, RefusesTypesAndDevices) {
  EXPECT_TRUE(refused(run_with(args_.q.dtype, ONCHIP_INT32), "q has dtype int32; it must be float32 or float16 or bf"));
  EXPECT_TRUE(refused(run_with(args_.q.dtype, 77), "q has dtype 77"));
  EXPECT_TRUE(refused(run_with(args_.k.dtype, ONCHIP_FLOAT16), "k has dtype float16; it must be bfloat16"));
  EXPECT_TRUE(refused(run_with(args_.out.dtype, ONCHIP_FLOAT16), "it must be float32 or bfloat16"));
  EXPECT_TRUE(refused(run_with(args_.lse.dtype, 0), "lse has dtype 0; it must be float32"));
  EXPECT_TRUE(refused(run_with(args_.dropout_seed_tensor, zeros({1}, ONCHIP_INT32)), "it must be int64"));
  EXPECT_TRUE(refused(run_with(args_.v.device, 1), "v is on GPU 1; it must be on the CPU"));
  EXPECT_TRUE(refused(run_with(args_.q.device, -2), "q has device -2"));
  EXPECT_EQ(run_with(args_.out.dtype, ONCHIP_FLOAT32), ONCHIP_OK);
}

TEST_F(AttentionChecks, RefusesOptions) {
  EXPECT_TRUE(refused(run_with(args_.scale, -HUGE_VAL), "scale is -inf"));
  EXPECT_TRUE(refused(run_with(args_.scale, 1e60), "scale is 1e+60"));
  for (const double softcap : {-1.0, 1e-60, HUGE_VAL, std::nan("")}) {
    EXPECT_TRUE(refused(run_with(args_.softcap, softcap), "softcap is "));
  }
  for (const double dropout : {-0.1, 1.0, std::nan("")}) {
    EXPECT_TRUE(refused(run_with(args_.dropout, dropout), "dropout is "));
  }
  EXPECT_TRUE(refused(run_with(args_.window_left, -2), "window_left is -2"));
  EXPECT_TRUE(refused(run_with(args_.window_right, -2), "window_right is -2"));
  EXPECT_TRUE(refused(run_with(args_.chunk, -1), "chunk is -1"));
  EXPECT_TRUE(refused(run_with(args_.max_seqlen_k, -1), "max_seqlen_k is -1"));
  EXPECT_TRUE(refused(run_with(args_.max_multiprocessors, -1), "max_multiprocessors is -1"));
  EXPECT_TRUE(refused(run_with(args_.precision, 3), "precision is 3"));
  EXPECT_EQ(run_with(args_.scale, 0.0), ONCHIP_OK);
  EXPECT_EQ(run_with(args_.scale, -1.0), ONCHIP_OK);
}

TEST_F(AttentionChecks, RefusesMemory) {
  EXPECT_TRUE(refused(run_with(args_.k.data, nullptr), "k has shape [2, 5, 2, 8] and null data"));
  EXPECT_TRUE(refused(run_with(args_.lse.data, static_cast<char*>(args_.lse.data) + 2), "a multiple of 4"));
  EXPECT_TRUE(refused(run_with(args_.q.strides[1], INT64_MIN), "no side may span"));
  EXPECT_TRUE(refused(run_with(args_.out.strides[1], 0), "overlaps itself"));
  EXPECT_TRUE(refused(run_with(args_.out.strides[2], 15), "overlaps itself"));
  EXPECT_TRUE(refused(run_with(args_.q.data, args_.out.data), "overlaps q"));
  EXPECT_TRUE(refused(run_with(args_.lse.data, args_.out.data), "overlaps out"));
  EXPECT_EQ(run_with(args_.k.strides[0], 0), ONCHIP_OK);
  EXPECT_EQ(run_with(args_.k.data, args_.v.data), ONCHIP_OK);
}

TEST_F(AttentionChecks, AcceptsSlicesOfOneBuffer) {
  args_.q = zeros({2, 3, 4, 24});
  args_.q.shape[3] = 8;
  args_.out = args_.q;
  args_.out.shape[3] = 16;
  shift(args_.out, 16);
  EXPECT_EQ(run(), ONCHIP_OK);
  shift(args_.out, 2);
  EXPECT_TRUE(refused(run(), "overlaps q"));
}

TEST_F(AttentionChecks, EmptyTensorsNeedNoData) {
  args_.k = tensor(nullptr, ONCHIP_BFLOAT16, {2, 0, 2, 8});
  args_.v = tensor(nullptr, ONCHIP_BFLOAT16, {2, 0, 2, 16});
  ASSERT_EQ(run(), ONCHIP_OK);
  EXPECT_EQ(*static_cast<float*>(args_.lse.data), -INFINITY);
}

TEST_F(AttentionChecks, VerifiesSequences) {
  pack({1, 1, 5}, {0, 4, 10});
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_q, offsets({-1, 2, 6})), "cu_seqlens_q[0] is -1"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_q, offsets({0, 4, 3})), "[2] is 3; it must be at least 4"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_k, offsets({0, 4, 11})), "[2] is 11; it must be at most 10"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_k, offsets({0, 4})), "cu_seqlens_k has shape [2]"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_q, offsets({})), "cu_seqlens_q has 0 entries"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_k, onchip_tensor{}), "cu_seqlens_k is missing"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_k.dtype, ONCHIP_INT64), "it must be int32"));
  EXPECT_TRUE(refused(run_with(args_.q, zeros({1, 6, 4, 8})), "it must have rank 3"));
}

TEST_F(AttentionChecks, RefusesWhatAGpuCannotRead) {
  move_to_gpu();
  EXPECT_TRUE(refused(run_with(args_.q.strides[3], 2), "q has address", ONCHIP_UNREADABLE_LAYOUT));
  EXPECT_TRUE(refused(run_with(args_.k.strides[1], 20), "strides [80, 20, 8, 1]", ONCHIP_UNREADABLE_LAYOUT));
  args_.out.strides[3] = 1000;
  args_.out.data = nullptr;
  EXPECT_EQ(checked(api::Purpose::kWorkspace).out.dim_stride, 1000);
  args_.out = zeros({2, 3, 4, 16});
  move_to_gpu();
  args_.q.dtype = args_.k.dtype = args_.v.dtype = args_.out.dtype = ONCHIP_FLOAT32;
  EXPECT_TRUE(refused(run(), "q has dtype float32", ONCHIP_UNSUPPORTED));
}

TEST_F(AttentionChecks, PlanningNeedsNoData) {
  pack({0, 6}, {0, 10});
  args_.q.data = args_.k.data = args_.v.data = args_.out.data = args_.cu_seqlens_q.data = nullptr;
  EXPECT_EQ(workspace_size(args_), 0U);
  EXPECT_TRUE(refused(onchip_attention_workspace(&args_, nullptr), "bytes is null"));
  EXPECT_EQ(checked(api::Purpose::kPrecompile).device, 0);
  args_.q.dtype = args_.k.dtype = args_.v.dtype = args_.out.dtype = ONCHIP_FLOAT32;
  EXPECT_TRUE(refused(onchip_attention_precompile(&args_), "q has dtype float32", ONCHIP_UNSUPPORTED));
}

TEST_F(AttentionChecks, StructSizeMayBeNewer) {
  EXPECT_TRUE(refused(onchip_attention(nullptr, nullptr, 0, nullptr), "args is null"));
  EXPECT_TRUE(refused(run_with(args_.struct_size, 0), "as set by onchip_attention_args_init"));
  EXPECT_TRUE(refused(run_with(args_.struct_size, SIZE_MAX), "struct_size is 18446744073709551615"));
  struct {
    onchip_attention_args known;
    int64_t added;
  } newer{args_, 0};
  newer.known.struct_size = sizeof newer;
  EXPECT_EQ(onchip_attention(&newer.known, nullptr, 0, nullptr), ONCHIP_OK);
  newer.added = 1;
  EXPECT_TRUE(refused(onchip_attention(&newer.known, nullptr, 0, nullptr), "needs a newer onchip"));
}

TEST_F(AttentionChecks, EachThreadHasItsOwnMessage) {
  const onchip_status status = run_with(args_.chunk, -1);
  std::thread([] { EXPECT_TRUE(refused(onchip_merge(nullptr, nullptr), "args is null")); }).join();
  EXPECT_TRUE(refused(status, "chunk is -1"));
}

TEST(TensorIsReadable, FollowsTheRulesOfTma) {
  const auto readable = [](uintptr_t address, std::array<int64_t, 3> shape, std::array<int64_t, 3> strides) {
    onchip_tensor view = tensor(reinterpret_cast<void*>(address), ONCHIP_FLOAT16, {shape[0], shape[1], shape[2]}, 0);
    std::copy(strides.begin(), strides.end(), view.strides);
    return onchip_tensor_is_readable(&view) == 1;
  };
  EXPECT_TRUE(readable(16, {4, 2, 46}, {48, 192, 1}));
  EXPECT_TRUE(readable(16, {4, 2, 8}, {0, 8, 1}));
  EXPECT_TRUE(readable(16, {4, 1, 1}, {8, -3, 5}));
  EXPECT_TRUE(readable(2, {0, 2, 8}, {1, 1, 3}));
  EXPECT_FALSE(readable(8, {4, 2, 8}, {16, 8, 1}));
  EXPECT_FALSE(readable(16, {4, 2, 46}, {92, 46, 1}));
  EXPECT_FALSE(readable(16, {4, 2, 8}, {-16, 8, 1}));
  EXPECT_FALSE(readable(16, {4, 2, 8}, {16, 8, 0}));
  EXPECT_FALSE(readable(16, {4, 2, 8}, {int64_t{1} << 39, 8, 1}));
  EXPECT_EQ(onchip_tensor_is_readable(nullptr), 0);
}

}  // namespace
}  // namespace onchip::test
