// What reaches the driver in absorbed MLA.
#include "launch_fixture.hpp"
#include "portable/append/params.h"
#include "sm90/mla/params.h"

namespace onchip::test {
namespace {

onchip_tensor channels_of(onchip_tensor whole, int first, int count) {
  whole.data = static_cast<u16*>(whole.data) + first;
  whole.shape[whole.rank - 1] = count;
  return whole;
}

class MlaLaunches : public WithFakeGpu {
 protected:
  MlaLaunches() {
    set_sizes(16, 1, 1, 128, 1, 576);
    args_.out = gpu({16, 1, 128, 512});
    args_.k = gpu({5000, 64, 1, 576});
    args_.v = channels_of(args_.k, 0, 512);
    paged_.page_table = gpu({16, 256}, ONCHIP_INT32);
    paged_.kv_lens = gpu({16}, ONCHIP_INT32);
  }

  auto run() {
    return launches<MlaParams, MlaCombineParams>({"mla", "mla_combine"},
                                                 [&] { paged_attention(paged_, workspace_for(paged_), stream_); });
  }

  PagedArgs paged_{args_};
};

TEST_F(MlaLaunches, PagesArriveByTmaInPairsOfCtas) {
  const auto [mla, combine] = run();
  EXPECT_EQ(mla.blocks, kSms);
  EXPECT_EQ(mla.cluster, 2);
  EXPECT_EQ(mla.params.work.worker_ctas.value(), 2);
  expect_map(mla.params.v_map, args_.v, 16);
  expect_map(mla.params.k_map, channels_of(args_.k, 512, 64), 16);
  EXPECT_EQ(mla.params.q.data, args_.q.data);
  EXPECT_EQ(mla.params.pages.table, paged_.page_table.data);
  EXPECT_EQ(mla.params.work.sequences.kv_starts, paged_.kv_lens.data);
  EXPECT_EQ(combine.blocks, 2 * kSms);
  EXPECT_EQ(combine.params.results.out.data, args_.out.data);
  const MlaPartials& partials = mla.params.partials;
  EXPECT_EQ(combine.params.partials.sums, partials.sums);
  constexpr i64 kRows = 2 * kSms * kMlaRows;
  expect_in_workspace({{partials.lists, kSms * sizeof(MlaPartList)},
                       {partials.softmaxes, kRows * sizeof(PartSoftmax)},
                       {partials.sums, kRows * 512 * sizeof(float)}});
}

TEST_F(MlaLaunches, AnOddLimitOfSmsLeavesWholeClusters) {
  args_.max_multiprocessors = 31;
  EXPECT_EQ(std::get<0>(run()).blocks, 30);
}

TEST_F(MlaLaunches, AnFp8TokenIsReadInItsThreeParts) {
  args_.k = args_.v = gpu({5000, 64, 1, 512}, ONCHIP_FLOAT8_E4M3);
  args_.indices = gpu({16, 1, 1, 2048}, ONCHIP_INT32);
  paged_.k_scale = paged_.v_scale = gpu({5000, 64, 1, 4}, ONCHIP_FLOAT32);
  paged_.k_rope_cache = gpu({5000, 64, 1, 64});
  const MlaParams params = std::get<0>(run()).params;
  EXPECT_EQ(params.v.data, args_.k.data);
  EXPECT_EQ(params.scales.data, paged_.k_scale.data);
  EXPECT_EQ(params.k.data, paged_.k_rope_cache.data);
  EXPECT_EQ(params.indices.data, args_.indices.data);
  EXPECT_EQ(params.work.top_k, 2048);
}

TEST_F(MlaLaunches, ADeterministicPromptNeedsNeitherWorkspaceNorCombine) {
  set_sizes(2, 300, 5000, 16, 1, 576);
  args_.v = channels_of(args_.k, 0, 512);
  args_.out = gpu({2, 300, 16, 512});
  args_.deterministic = 1;
  const auto [mla] = launches<MlaParams>({"mla"}, [&] { attention(args_, workspace_for(args_), stream_); });
  EXPECT_EQ(workspace_.bytes, 0);
  expect_map(mla.params.v_map, args_.v, 16);
  EXPECT_EQ(mla.params.pages.table, nullptr);
}

TEST_F(MlaLaunches, AppendCutsALatentIntoSpans) {
  AppendArgs tokens;
  tokens.k = gpu({48, 1, 576});
  tokens.k_cache = args_.k;
  tokens.slots = gpu({48}, ONCHIP_INT64);
  const auto [append] = launches<AppendParams>({"append"}, [&] { append_kv(tokens, stream_); });
  EXPECT_EQ(append.params.warps, 48 * 3);
  EXPECT_EQ(append.params.slots.data, tokens.slots.data);
  EXPECT_TRUE(append.params.wide_slots);
}

}  // namespace
}  // namespace onchip::test
