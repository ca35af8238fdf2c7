#include "api/checks.hpp"
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class PagedChecks : public WithValidCache {
 protected:
  Paged checked(api::Purpose purpose = api::Purpose::kRun) { return api::check(&paged_, purpose); }
};

TEST_F(PagedChecks, TheTableBoundsTheLengths) {
  const auto sizes = [&] {
    const Paged problem = checked(api::Purpose::kWorkspace);
    return std::vector{problem.pages.count, problem.pages.size.value(), problem.pages.capacity,
                       problem.attention.kv_tokens, problem.attention.max_kv_len};
  };
  EXPECT_EQ(sizes(), (std::vector{4, 4, 12, 12, 12}));
  args_.max_seqlen_k = 7;
  EXPECT_EQ(sizes(), (std::vector{4, 4, 12, 12, 7}));
  paged_.page_table = tensor(nullptr, ONCHIP_INT32, {2, kMaxTokens});
  EXPECT_EQ(sizes(), (std::vector{4, 4, kMaxTokens, kMaxTokens, 7}));
  EXPECT_NE(checked(api::Purpose::kWorkspace).pages.table, nullptr);
  paged_.page_table = {};
  EXPECT_EQ(sizes(), (std::vector{4, 4, 4, 4, 4}));
  EXPECT_EQ(checked().pages.table, nullptr);
}

TEST_F(PagedChecks, RefusesShapesAndTypes) {
  EXPECT_TRUE(refused(run_with(paged_.attention, nullptr), "attention is null"));
  EXPECT_TRUE(refused(run_with(args_.k.rank, 3), "it must have rank 4, [pages, page_size, kv_heads, dim]"));
  EXPECT_TRUE(refused(run_with(args_.k.shape[1], 0), "its page size is 0"));
  EXPECT_TRUE(refused(run_with(args_.k.shape[2], 3), "a multiple of the 3 heads of k_cache"));
  EXPECT_TRUE(
      refused(run_with(args_.k.shape[3], 4), "k_cache has shape [4, 4, 2, 4]; it must have shape [4, 4, 2, 8]"));
  EXPECT_TRUE(refused(run_with(args_.v.shape[0], 3), "v_cache has shape [3, 4, 2, 16]"));
  EXPECT_TRUE(refused(run_with(args_.k.dtype, ONCHIP_FLOAT16), "it must be bfloat16 or float8_e4m3"));
  EXPECT_TRUE(refused(run_with(args_.k.dtype, ONCHIP_FLOAT8_E4M3), "v_cache has dtype bfloat16; it must be float8"));
  EXPECT_TRUE(refused(run_with(paged_.page_table.shape[0], 1), "page_table has shape [1, 3]"));
  EXPECT_TRUE(refused(run_with(paged_.page_table.dtype, ONCHIP_INT64), "page_table has dtype int64"));
  EXPECT_TRUE(refused(run_with(paged_.kv_lens, onchip_tensor{}), "kv_lens is missing"));
  EXPECT_TRUE(refused(run_with(args_.out.data, args_.v.data), "overlaps v_cache"));
  args_.k.shape[0] = args_.v.shape[0] = 1;
  EXPECT_TRUE(refused(run_with(paged_.page_table, onchip_tensor{}), "one for each of the 2 sequences"));
}

TEST_F(PagedChecks, RefusesByNameWhatPagesLack) {
  EXPECT_TRUE(refused(run_with(args_.dropout, 0.5), "paged attention has no dropout"));
  EXPECT_TRUE(refused(run_with(args_.mask, zeros({1, 1, 3, 12}, ONCHIP_BOOL)), "over the new tokens alone"));
  EXPECT_TRUE(refused(run_with(args_.bias, zeros({1, 1, 3, 12})), "paged attention takes no bias"));
  EXPECT_TRUE(refused(run_with(args_.precision, ONCHIP_PRECISION_FP8), "precision is 1"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_k, offsets({0, 7, 12})), "cu_seqlens_k is given"));
}

TEST_F(PagedChecks, ScalesAreStaticOrDynamicAndFor8BitsAlone) {
  paged_.k_scale = filled({1}, {0.5F});
  EXPECT_TRUE(refused(run(), "v_scale is missing"));
  paged_.v_scale = filled({2, 2}, {1.0F, 2.0F, 3.0F, 4.0F});
  EXPECT_TRUE(refused(run(), "only float8_e4m3 and int8 have scales"));
  args_.k.dtype = args_.v.dtype = ONCHIP_FLOAT8_E4M3;
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_FALSE(checked().scales.dynamic);
  for (const float bad : {0.0F, -1.0F, INFINITY, NAN}) {
    EXPECT_TRUE(refused(run_with(paged_.v_scale, filled({2, 2}, {1.0F, 1.0F, 1.0F, bad})), "KV head 1 of sequence 1"));
  }
  EXPECT_TRUE(refused(run_with(paged_.k_scale, zeros({4}, ONCHIP_FLOAT32)), "k_scale has shape [4]"));
  paged_.k_scale = zeros({4, 4, 2}, ONCHIP_FLOAT32);
  EXPECT_TRUE(refused(run(), "v_scale has shape [2, 2]; it must have shape [4, 4, 2]"));
  paged_.v_scale = paged_.k_scale;
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_TRUE(checked().scales.dynamic);
}

TEST_F(PagedChecks, AnE4M3CacheNeedsScales) {
  args_.k.dtype = args_.v.dtype = ONCHIP_FLOAT8_E4M3;
  EXPECT_TRUE(refused(run(), "k_scale and v_scale are not given"));
  EXPECT_EQ(run_with(paged_.unit_scales, 1), ONCHIP_OK);
}

TEST_F(PagedChecks, VerifiesLengthsAndThePagesThatAreFollowed) {
  EXPECT_EQ(run_with(paged_.kv_lens, offsets({8, 0})), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(paged_.kv_lens, offsets({7, -1})), "kv_lens[1] is -1"));
  EXPECT_TRUE(refused(run_with(paged_.kv_lens, offsets({13, 5})), "kv_lens[0] is 13, which is past the last page"));
  EXPECT_TRUE(refused(run_with(paged_.kv_lens, offsets({9, 5})), "page_table[0, 2] is -1"));
  EXPECT_TRUE(refused(run_with(paged_.kv_lens, offsets({7, 9})), "page_table[1, 2] is 99"));

  // The queries of the first sequence stand at positions 5 to 7.
  paged_.page_table = filled({2, 3}, {4, 0, -1, 1, 2, -1});
  paged_.kv_lens = offsets({8, 5});
  EXPECT_EQ(run_with(args_.window_left, 1), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(args_.window_left, 2), "page_table[0, 0] is 4"));
  EXPECT_EQ(run_with(args_.chunk, 4), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(args_.chunk, 3), "page_table[0, 0] is 4"));

  args_.q = zeros({6, 4, 8});
  args_.out = zeros({6, 4, 16});
  args_.lse = {};
  EXPECT_EQ(run_with(args_.cu_seqlens_q, offsets({0, 0, 5})), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_q, offsets({0, 1, 5})), "page_table[0, 0] is 4"));
  EXPECT_TRUE(refused(run_with(args_.cu_seqlens_q, offsets({0, 0, 7})), "cu_seqlens_q[2] is 7"));
}

TEST_F(PagedChecks, ACacheOrATableMayBeEmpty) {
  args_.k = tensor(nullptr, ONCHIP_BFLOAT16, {0, 4, 2, 8});
  args_.v = tensor(nullptr, ONCHIP_BFLOAT16, {0, 4, 2, 16});
  EXPECT_TRUE(refused(run(), "less than 0, the number of pages"));
  paged_.kv_lens = offsets({0, 0});
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_EQ(run_with(paged_.page_table, tensor(nullptr, ONCHIP_INT32, {2, 0})), ONCHIP_OK);
  EXPECT_EQ(*static_cast<float*>(args_.lse.data), -INFINITY);
  EXPECT_EQ(workspace_size(paged_), 0U);
}

TEST_F(PagedChecks, AGpuNeedsRowsOfWhole16ByteUnits) {
  move_cache_to_gpu();
  EXPECT_EQ(checked().attention.device, 0);
  EXPECT_TRUE(refused(run_with(args_.v.strides[1], 36), "v_cache has address", ONCHIP_UNREADABLE_LAYOUT));
  EXPECT_TRUE(refused(run_with(args_.q.strides[2], 4), "q has address", ONCHIP_UNREADABLE_LAYOUT));
  args_.k.dtype = args_.v.dtype = ONCHIP_FLOAT8_E4M3;
  EXPECT_TRUE(refused(onchip_paged_attention_precompile(&paged_), "a multiple of 16", ONCHIP_UNSUPPORTED));
  args_.k.dtype = args_.v.dtype = ONCHIP_BFLOAT16;
  args_.q.shape[3] = args_.k.shape[3] = 4;
  EXPECT_TRUE(refused(run(), "k_cache has head dim 4", ONCHIP_UNSUPPORTED));
}

}  // namespace
}  // namespace onchip::test
