// What only the CPU backend computes must never reach a GPU kernel, which would ignore it.
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

using CpuOnlyAttention = WithValidCall;

onchip_tensor on_gpu(onchip_tensor moved) {
  moved.device = 0;
  return moved;
}

::testing::AssertionResult lacks_kernel(onchip_status status, const std::string& what) {
  return refused(status, "no GPU kernel for " + what, ONCHIP_UNSUPPORTED);
}

TEST_F(CpuOnlyAttention, WideKeysHaveNoFp8AttentionAnywhere) {
  args_.q = zeros({2, 3, 4, 576});
  args_.k = zeros({2, 5, 2, 576});
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(args_.precision, ONCHIP_PRECISION_FP8), "8-bit attention takes at most 256"));
}

class CpuOnlyCache : public WithValidCache {
 protected:
  CpuOnlyCache() {
    move_cache_to_gpu();
    append_.k = on_gpu(zeros({2, 3, 2, 8}));
    append_.v = on_gpu(zeros({2, 3, 2, 16}));
    append_.k_cache = args_.k;
    append_.v_cache = args_.v;
    append_.page_table = paged_.page_table;
    append_.kv_lens = paged_.kv_lens;
  }

  onchip_status append() { return onchip_append_kv(&append_, nullptr); }

  AppendArgs append_;
};

TEST_F(CpuOnlyCache, ScalesOfTinyBlocks) {
  args_.k.dtype = args_.v.dtype = append_.k_cache.dtype = append_.v_cache.dtype = ONCHIP_FLOAT8_E4M3;
  paged_.k_scale = append_.k_scale = on_gpu(zeros({4, 4, 2, 2}, ONCHIP_FLOAT8_E8M0));
  paged_.v_scale = append_.v_scale = on_gpu(zeros({4, 4, 2, 1}, ONCHIP_FLOAT8_E8M0));
  EXPECT_TRUE(lacks_kernel(run(), "block scales"));
  EXPECT_TRUE(lacks_kernel(append(), "block scales"));
}

TEST_F(CpuOnlyCache, RotaryChannelsApart) {
  paged_.k_rope_cache = append_.k_rope_cache = on_gpu(zeros({4, 4, 2, 4}, ONCHIP_FLOAT32));
  args_.k = append_.k_cache = on_gpu(zeros({4, 4, 2, 4}));
  EXPECT_TRUE(lacks_kernel(run(), "a k_rope_cache that lacks the dtype of q"));
  EXPECT_TRUE(lacks_kernel(append(), "a k_rope_cache that lacks the dtype of k"));
}

TEST_F(CpuOnlyCache, RotationThatNoWarpHolds) {
  append_.k = on_gpu(zeros({2, 3, 2, 512}));
  append_.k_cache = on_gpu(zeros({4, 4, 2, 512}));
  append_.rotary_cos = append_.rotary_sin = on_gpu(zeros({9, 8}));
  append_.rotary_offset = 4;
  EXPECT_TRUE(lacks_kernel(append(), "a rotary_offset that is no multiple of 8"));
  append_.rotary_offset = 248;
  EXPECT_TRUE(lacks_kernel(append(), "rotated channels on both sides"));
}

TEST_F(CpuOnlyCache, AScaleForAWholeWideRow) {
  append_.k = on_gpu(zeros({2, 3, 2, 512}));
  append_.k_cache = on_gpu(zeros({4, 4, 2, 512}, ONCHIP_FLOAT8_E4M3));
  append_.v = append_.v_cache = {};
  append_.k_scale = on_gpu(zeros({4, 4, 2}, ONCHIP_FLOAT32));
  EXPECT_TRUE(lacks_kernel(append(), "dynamic scales of more than 256 channels"));
}

}  // namespace
}  // namespace onchip::test
