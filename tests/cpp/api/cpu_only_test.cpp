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

TEST_F(CpuOnlyAttention, Indices) {
  args_.indices = zeros({2, 3, 2, 4}, ONCHIP_INT32);
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_TRUE(lacks_kernel(onchip_attention_precompile(&args_), "indices"));
  move_to_gpu();
  EXPECT_TRUE(lacks_kernel(run_with(args_.indices.device, 0), "indices"));
}

TEST_F(CpuOnlyAttention, WideKeys) {
  args_.q = zeros({2, 3, 4, 576});
  args_.k = zeros({2, 5, 2, 576});
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_TRUE(refused(run_with(args_.precision, ONCHIP_PRECISION_FP8), "FP8 attention takes at most 256"));
  move_to_gpu();
  EXPECT_TRUE(refused(run(), "q has head dim 576; on a GPU", ONCHIP_UNSUPPORTED));
}

TEST_F(CpuOnlyAttention, AbsorbedMlaBeyondThePlainForwardPass) {
  args_.q = zeros({2, 3, 4, 512});
  args_.k = args_.v = zeros({2, 5, 2, 512});
  args_.out = zeros({2, 3, 4, 512});
  move_to_gpu();
  EXPECT_TRUE(lacks_kernel(run_with(args_.dropout, 0.5), "absorbed MLA with"));
  EXPECT_TRUE(lacks_kernel(run_with(args_.mask, on_gpu(zeros({1, 1, 3, 5}, ONCHIP_BOOL))), "absorbed MLA with"));
  BackwardArgs backward(args_);
  backward.d_out = args_.out;
  EXPECT_TRUE(refused(onchip_backward(&backward, nullptr, 0, nullptr), "q has head dim 512", ONCHIP_UNSUPPORTED));
}

TEST_F(CpuOnlyAttention, WideValuesAndTheirMerge) {
  args_.v = zeros({2, 5, 2, 264});
  args_.out = zeros({2, 3, 4, 264});
  MergeArgs merge;
  merge.parts = 1;
  merge.outs = &args_.out;
  merge.lses = &args_.lse;
  merge.out = args_.out;
  EXPECT_EQ(run(), ONCHIP_OK);
  EXPECT_EQ(onchip_merge(&merge, nullptr), ONCHIP_OK);
  move_to_gpu();
  merge.out = args_.out;
  EXPECT_TRUE(refused(run(), "v has head dim 264; on a GPU", ONCHIP_UNSUPPORTED));
  EXPECT_TRUE(refused(onchip_merge(&merge, nullptr), "out has head dim 264; on a GPU", ONCHIP_UNSUPPORTED));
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

TEST_F(CpuOnlyCache, IndicesAndTreeMasks) {
  EXPECT_TRUE(lacks_kernel(run_with(args_.indices, on_gpu(zeros({2, 3, 1, 4}, ONCHIP_INT32))), "indices"));
  EXPECT_TRUE(lacks_kernel(run_with(args_.mask, on_gpu(zeros({2, 3, 3}, ONCHIP_BOOL))), "a mask"));
}

TEST_F(CpuOnlyCache, WideHeads) {
  args_.v = on_gpu(zeros({4, 4, 2, 512}));
  args_.out = on_gpu(zeros({2, 3, 4, 512}));
  EXPECT_TRUE(refused(run(), "v_cache has head dim 512; on a GPU", ONCHIP_UNSUPPORTED));
}

TEST_F(CpuOnlyCache, BlockScales) {
  args_.k.dtype = args_.v.dtype = append_.k_cache.dtype = append_.v_cache.dtype = ONCHIP_FLOAT8_E4M3;
  paged_.k_scale = append_.k_scale = on_gpu(zeros({4, 4, 2, 1}, ONCHIP_FLOAT8_E8M0));
  paged_.v_scale = append_.v_scale = on_gpu(zeros({4, 4, 2, 1}, ONCHIP_FLOAT8_E8M0));
  EXPECT_TRUE(lacks_kernel(run(), "block scales"));
  EXPECT_TRUE(lacks_kernel(append(), "block scales"));
}

TEST_F(CpuOnlyCache, RotaryChannelsApart) {
  paged_.k_rope_cache = append_.k_rope_cache = on_gpu(zeros({4, 4, 2, 4}, ONCHIP_FLOAT32));
  args_.k = append_.k_cache = on_gpu(zeros({4, 4, 2, 4}));
  EXPECT_TRUE(lacks_kernel(run(), "k_rope_cache"));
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

TEST_F(CpuOnlyCache, OtherFormatsOfALatent) {
  args_.q = on_gpu(zeros({2, 3, 4, 576}));
  args_.out = on_gpu(zeros({2, 3, 4, 512}));
  args_.k = args_.v = on_gpu(zeros({4, 4, 1, 576}, ONCHIP_FLOAT8_E4M3));
  args_.v.shape[3] = 512;
  paged_.unit_scales = 1;
  EXPECT_TRUE(lacks_kernel(run(), "a float8_e4m3 latent"));
  args_.k = args_.v;
  paged_.k_rope_cache = on_gpu(zeros({4, 4, 1, 64}));
  EXPECT_TRUE(lacks_kernel(run(), "a float8_e4m3 latent"));
  EXPECT_TRUE(lacks_kernel(run_with(paged_.k_rope_cache.dtype, ONCHIP_FLOAT16), "a k_rope_cache that lacks"));
}

}  // namespace
}  // namespace onchip::test
