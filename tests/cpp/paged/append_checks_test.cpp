#include "api/checks.hpp"
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class AppendChecks : public WithValidCache {
 protected:
  AppendChecks() {
    append_.k = zeros({2, 3, 2, 8});
    append_.v = zeros({2, 3, 2, 16});
    append_.k_cache = args_.k;
    append_.v_cache = args_.v;
    append_.page_table = paged_.page_table;
    append_.kv_lens = paged_.kv_lens;
  }

  void rotate(int positions) { append_.rotary_cos = append_.rotary_sin = zeros({positions, 4}, ONCHIP_FLOAT32); }

  onchip_status run() override { return onchip_append_kv(&append_, nullptr); }

  AppendArgs append_;
};

TEST_F(AppendChecks, RefusesShapesTypesAndOverlaps) {
  EXPECT_TRUE(refused(run_with(append_.k.rank, 3), "or rank 3 with cu_seqlens"));
  EXPECT_TRUE(refused(run_with(append_.v.shape[1], 2), "v has shape [2, 2, 2, 16]"));
  EXPECT_TRUE(refused(run_with(append_.v.dtype, ONCHIP_FLOAT16), "it must be bfloat16, the dtype of k"));
  EXPECT_TRUE(refused(run_with(append_.k_cache.shape[2], 1), "it must have shape [4, 4, 2, 8]"));
  EXPECT_TRUE(refused(run_with(append_.v_cache.shape[3], 8), "it must have shape [4, 4, 2, 16]"));
  EXPECT_TRUE(refused(run_with(append_.k_cache.strides[0], 0), "overlaps itself"));
  EXPECT_TRUE(refused(run_with(append_.k_cache.data, append_.v_cache.data), "overlaps k_cache"));
  EXPECT_TRUE(refused(run_with(append_.k.data, append_.k_cache.data), "overlaps k at"));
  append_.k_cache.dtype = append_.v_cache.dtype = ONCHIP_FLOAT8_E4M3;
  EXPECT_TRUE(refused(run(), "k_scale and v_scale are not given"));
  EXPECT_EQ(run_with(append_.unit_scales, 1), ONCHIP_OK);
  append_.k_scale = append_.v_scale = filled({1}, {2.0F});
  EXPECT_TRUE(refused(run_with(append_.unit_scales, 1), "give one or the other"));
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(append_.k_scale, filled({2}, {1.0F, 0.0F})), "k_scale is 0 for KV head 1"));
  append_.k_scale = append_.v_scale = zeros({4, 4, 2}, ONCHIP_FLOAT32);
  EXPECT_TRUE(refused(run(), "overlaps k_scale"));
}

TEST_F(AppendChecks, RotationNeedsBothTablesAndEnoughChannels) {
  EXPECT_TRUE(refused(run_with(append_.positions, zeros({2, 3}, ONCHIP_INT32)), "positions is given without"));
  rotate(7);
  EXPECT_TRUE(refused(run_with(append_.rotary_sin, onchip_tensor{}), "rotary_sin is missing"));
  EXPECT_TRUE(refused(run_with(append_.rotary_cos.shape[1], 5), "channel pairs is 5 and must be from 1 to 4"));
  EXPECT_TRUE(refused(run_with(append_.rotary_sin.shape[0], 6), "rotary_sin has shape [6, 4]"));
  EXPECT_TRUE(refused(run_with(append_.rotary_cos.dtype, ONCHIP_FLOAT16), "it must be float32 or bfloat16"));
  EXPECT_TRUE(refused(run_with(append_.positions, zeros({6}, ONCHIP_INT32)), "it must have shape [2, 3]"));
}

TEST_F(AppendChecks, QOutMayBeQButNothingElse) {
  rotate(7);
  append_.q = zeros({2, 3, 2, 8});
  EXPECT_TRUE(refused(run(), "q_out is missing"));
  EXPECT_EQ(run_with(append_.q_out, append_.q), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(append_.q_out, append_.k), "overlaps k at"));
  append_.q_out = append_.q;
  shift(append_.q_out, 2);
  EXPECT_TRUE(refused(run(), "overlaps q at"));
  append_.q = append_.q_out = append_.k;
  EXPECT_TRUE(refused(run(), "overlaps k at"));
}

TEST_F(AppendChecks, VerifiesEverySequenceBeforeItWritesAny) {
  constexpr uint16_t kOne = 0x3F80;
  std::fill_n(static_cast<uint16_t*>(append_.k.data), 2 * 3 * 2 * 8, kOne);
  const auto written = [&] {
    const auto* cache = static_cast<uint16_t*>(append_.k_cache.data);
    return std::count(cache, cache + 4 * 4 * 2 * 8, kOne) / (2 * 8);
  };
  EXPECT_TRUE(refused(run_with(append_.kv_lens, offsets({7, 13})), "kv_lens[1] is 13, which is past the last page"));
  EXPECT_TRUE(refused(run_with(append_.kv_lens, offsets({7, 9})), "page_table[1, 2] is 99"));
  EXPECT_TRUE(refused(run_with(append_.kv_lens, offsets({7, 2})), "kv_lens[1] is 2; it counts the 3 new tokens"));
  EXPECT_TRUE(refused(run_with(append_.page_table, filled({2, 2}, {3, 0, -1, 2})), "page_table[1, 0] is -1"));
  EXPECT_EQ(written(), 0);
  EXPECT_EQ(run_with(append_.kv_lens, offsets({7, 0})), ONCHIP_OK);
  EXPECT_EQ(written(), 3);
  EXPECT_EQ(run_with(append_.page_table, filled({2, 2}, {-1, 0, 1, 2})), ONCHIP_OK);
  EXPECT_EQ(written(), 6);
}

TEST_F(AppendChecks, VerifiesPositions) {
  rotate(6);
  EXPECT_TRUE(refused(run(), "kv_lens[0] is 7; it must be at most 6, the number of positions"));
  EXPECT_EQ(run_with(append_.positions, filled({2, 3}, {0, 1, 5, 0, 0, 0})), ONCHIP_OK);
  EXPECT_TRUE(
      refused(run_with(append_.positions, filled({2, 3}, {0, 1, 5, 0, 6, 0})), "6 for new token 1 of sequence 1"));

  append_.k = zeros({4, 2, 8});
  append_.v = zeros({4, 2, 16});
  append_.positions = offsets({0, 1, 2, -1});
  EXPECT_EQ(run_with(append_.cu_seqlens, offsets({0, 1, 3})), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(append_.cu_seqlens, offsets({0, 1, 4})), "-1 for new token 2 of sequence 1"));
  EXPECT_TRUE(refused(run_with(append_.cu_seqlens, offsets({0, 1, 5})), "cu_seqlens[2] is 5"));
}

TEST_F(AppendChecks, AGpuNeedsReadableTensors) {
  append_.q = args_.q;
  append_.q_out = zeros({2, 3, 4, 16});
  append_.q_out.shape[3] = 8;
  for (onchip_tensor* moved : {&append_.k, &append_.v, &append_.k_cache, &append_.v_cache, &append_.page_table,
                               &append_.kv_lens, &append_.q, &append_.q_out}) {
    moved->device = 0;
  }
  EXPECT_EQ(api::check(&append_).heads, 4);
  EXPECT_TRUE(refused(run_with(append_.k.strides[2], 4), "k has address", ONCHIP_UNREADABLE_LAYOUT));
  EXPECT_TRUE(refused(run_with(append_.q_out.strides[3], 2), "q_out has address", ONCHIP_UNREADABLE_LAYOUT));
}

}  // namespace
}  // namespace onchip::test
