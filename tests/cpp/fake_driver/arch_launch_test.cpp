// Each GPU gets its own kernels, and no launch attribute that it lacks.
#include "launch_fixture.hpp"
#include "portable/decode/params.h"
#include "portable/quantize/params.h"
#include "sm80/backward/params.h"
#include "sm80/forward/params.h"

namespace onchip::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

struct OtherGpu {
  int device;
  const char* name;
  const char* target;
  int shared_kilobytes;
  bool has_pdl;
};

void PrintTo(const OtherGpu& gpu, std::ostream* to) { *to << gpu.target; }

class OtherArchs : public WithFakeGpu, public ::testing::WithParamInterface<OtherGpu> {
 protected:
  OtherArchs() {
    device_ = GetParam().device;
    target_ = GetParam().target;
    shared_limit_ = GetParam().shared_kilobytes * 1024;
    has_pdl_ = GetParam().has_pdl;
    set_sizes(4, 2000, 2000, 32, 8);
  }
};

INSTANTIATE_TEST_SUITE_P(, OtherArchs,
                         ::testing::Values(OtherGpu{3, "A100", "sm_80", 163, false},
                                           OtherGpu{4, "L4", "sm_89", 99, false},
                                           OtherGpu{5, "B200", "sm_100", 227, true},
                                           OtherGpu{6, "RTX 5090", "sm_120", 99, true},
                                           OtherGpu{7, "Unheard of", "sm_142", 99, true}));

TEST_P(OtherArchs, TheForwardPassHasACtaForEachTile) {
  const auto call = [&] { attention(args_, workspace_for(args_), stream_); };
  const auto [forward] = launches<sm80::ForwardParams>({"forward_sm80"}, call);
  EXPECT_EQ(forward.blocks, forward.params.work.grid.order.size());
  EXPECT_EQ(forward.params.q.data, args_.q.data);
  EXPECT_EQ(forward.params.k.numbers.data, args_.k.data);
  EXPECT_EQ(forward.params.v.numbers.data, args_.v.data);
  EXPECT_EQ(workspace_.bytes, 0);
  args_.max_multiprocessors = 10;
  EXPECT_EQ(std::get<0>(launches<sm80::ForwardParams>({"forward_sm80"}, call)).blocks, 10);
}

TEST_P(OtherArchs, TheBackwardPassAddsToSumsThatThePreprocessZeroes) {
  BackwardArgs gradients(args_);
  gradients.d_out = gpu({4, 2000, 32, 128});
  gradients.d_q = gpu({4, 2000, 32, 128});
  gradients.d_k = gpu({4, 2000, 8, 128});
  gradients.d_v = gpu({4, 2000, 8, 128});
  args_.deterministic = 1;
  const auto [first, main, last] = launches<PreprocessParams, sm80::BackwardParams, sm80::RoundQueriesParams>(
      {"backward_preprocess", "backward_sm80", "round_queries"},
      [&] { backward(gradients, workspace_for(gradients), stream_); });
  constexpr i64 kRows = i64{4} * 2000 * 32;
  expect_in_workspace({{main.params.tickets, 4},
                       {main.params.turns, main.params.turns_per_head * 32 * 4},
                       {main.params.d_q.data, kRows * 128 * 4},
                       {main.params.delta.data, kRows * 4},
                       {main.params.softmaxes, kRows * 8}});
  EXPECT_EQ(first.params.counters, main.params.tickets);
  EXPECT_EQ(first.params.counters + first.params.counter_count, main.params.delta.data);
  EXPECT_EQ(last.params.sums.data, main.params.d_q.data);
  EXPECT_EQ(last.params.d_q.data, gradients.d_q.data);
  EXPECT_GE(i64{last.blocks} * last.params.cta_rows(), kRows);
}

TEST_P(OtherArchs, AMixedBatchOfWideHeadsFitsTheSharedMemory) {
  PagedArgs paged(args_);
  args_.k = gpu({5000, 16, 2, 256});
  args_.v = gpu({5000, 16, 2, 256});
  args_.q = gpu({3000, 32, 256});
  args_.out = gpu({3000, 32, 256});
  args_.lse = {};
  args_.cu_seqlens_q = gpu({17}, ONCHIP_INT32);
  paged.page_table = gpu({16, 256}, ONCHIP_INT32);
  paged.kv_lens = gpu({16}, ONCHIP_INT32);
  const auto [forward, decode] = launches<sm80::ForwardParams, DecodeParams>(
      {"forward_sm80", "decode", "decode_combine"}, [&] { paged_attention(paged, workspace_for(paged), stream_); });
  EXPECT_EQ(forward.params.pages.table, paged.page_table.data);
  EXPECT_EQ(forward.params.work.grid.skipped_queries, decode.params.work.most_queries);
}

TEST_P(OtherArchs, Fp8AttentionIsRefusedByTheNameOfTheGpu) {
  args_.precision = ONCHIP_PRECISION_FP8;
  EXPECT_THAT([&] { workspace_for(args_); }, ThrowsMessage<std::exception>(HasSubstr(GetParam().name)));
}

TEST_P(OtherArchs, Int8AttentionKeepsVInSixteenBits) {
  set_sizes(4, 2000, 2000, 32, 8);
  args_.precision = ONCHIP_PRECISION_INT8;
  const auto [quantize, forward] = launches<QuantizeParams, sm80::ForwardParams>(
      {"quantize", "forward_sm80"}, [&] { attention(args_, workspace_for(args_), stream_); });
  const QuantizeParams& made = quantize.params;
  EXPECT_EQ(made.layout.v_block_bytes(), kQuantizedBlockKeys * 128 * 2);
  EXPECT_EQ(forward.params.quantized.keys, made.keys);
  expect_in_workspace({{made.keys, made.layout.k_bytes()}, {made.values, made.layout.v_bytes()}});
}

using HopperLaunches = WithFakeGpu;

TEST_F(HopperLaunches, OddWideHeadsAndIndicesRunOnMmaSync) {
  const auto call = [&] { attention(args_, workspace_for(args_), stream_); };
  set_sizes(4, 2000, 2000, 32, 8, 448);
  EXPECT_EQ(std::get<0>(launches<sm80::ForwardParams>({"forward_sm80"}, call)).threads, 256);
  set_sizes(4, 2000, 2000, 32, 8);
  args_.indices = gpu({4, 2000, 8, 100}, ONCHIP_INT32);
  const auto [sparse] = launches<sm80::ForwardParams>({"forward_sm80"}, call);
  EXPECT_EQ(sparse.params.lists.indices.data, args_.indices.data);
  EXPECT_EQ(sparse.params.work.tile_tokens(), 1);
}

}  // namespace
}  // namespace onchip::test
