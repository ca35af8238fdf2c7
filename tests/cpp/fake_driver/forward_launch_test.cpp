// What reaches the driver in forward calls, and how calls get their workspace.
#include "launch_fixture.hpp"
#include "portable/combine/params.h"
#include "portable/mask/list_blocks_params.h"
#include "portable/mask/params.h"
#include "portable/quantize/params.h"
#include "sm90/forward/params.h"
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class ForwardLaunches : public WithFakeGpu {
 protected:
  template <typename... Params>
  auto run(const std::vector<std::string>& names) {
    return launches<Params...>(names, [&] { attention(args_, workspace_for(args_), stream_); });
  }
};

TEST_F(ForwardLaunches, AFullGpuGetsOnePersistentKernel) {
  set_sizes(4, 1000, 1200, 32, 8);
  args_.causal = 1;
  const auto [forward] = run<ForwardParams>({"forward"});
  const ForwardWork& work = forward.params.work;
  EXPECT_EQ(forward.blocks, kSms);
  EXPECT_EQ(forward.threads, 128 + 2 * work.tile_tokens() * work.gqa_heads);  // a producer; 128 for each 64 rows
  const int tile_rows = work.tile_tokens() * work.gqa_heads + 4 * work.block_keys.value();  // Q; K and V twice
  EXPECT_GT(forward.kernel.shared_limit, tile_rows * 128 * 2);
  expect_map(forward.params.q, args_.q, work.tile_tokens(), work.gqa_heads);
  expect_map(forward.params.k, args_.k, work.block_keys.value());
  expect_map(forward.params.v, args_.v, work.block_keys.value());
  EXPECT_EQ(forward.params.out.data, args_.out.data);
  EXPECT_EQ(forward.params.lse.data, args_.lse.data);
  expect_in_workspace({{forward.params.tickets.counter, sizeof(Tickets::Counter)}});

  args_.max_multiprocessors = 20;
  const auto [limited] = run<ForwardParams>({"forward"});
  EXPECT_EQ(limited.blocks, 20);
  EXPECT_NE(limited.params.tickets.stamp, forward.params.tickets.stamp);
}

TEST_F(ForwardLaunches, WideHeadsRunOnWholeClustersOfTwo) {
  set_sizes(4, 1024, 1200, 32, 8, 512);
  args_.causal = 1;
  const auto [forward] = run<ForwardParams>({"forward"});
  EXPECT_EQ(forward.cluster, 2);
  EXPECT_EQ(forward.blocks, kSms);
  expect_map(forward.params.k, args_.k, forward.params.work.block_keys.value());

  args_.max_multiprocessors = 7;
  EXPECT_EQ(std::get<0>(run<ForwardParams>({"forward"})).blocks, 6);
  args_.max_multiprocessors = 1;
  run<>({"forward_sm80"});
}

TEST_F(ForwardLaunches, SplitKvWritesPartsThatTheMergeReads) {
  set_sizes(1, 3, 65'536, 8, 2);
  const auto [forward, merge] = run<ForwardParams, CombineParams>({"forward", "combine"});
  const int splits = forward.params.work.splits.value();
  constexpr int kRows = 3 * 8;
  EXPECT_GT(splits, 1);
  EXPECT_EQ(merge.params.parts, splits);
  EXPECT_EQ(merge.blocks, kRows / CombineParams::kRowsPerCta);
  EXPECT_EQ(merge.params.views[0].out.data, forward.params.out.data);
  EXPECT_EQ(merge.params.views[0].lse.data, forward.params.lse.data);
  EXPECT_EQ(forward.params.out_split_stride, kRows * 128);
  EXPECT_EQ(merge.params.out_part_stride, kRows * 128);
  EXPECT_EQ(merge.params.result.out.data, args_.out.data);
  expect_in_workspace({{forward.params.tickets.counter, sizeof(Tickets::Counter)},
                       {forward.params.out.data, 4 * splits * kRows * 128},
                       {forward.params.lse.data, 4 * splits * kRows}});
}

TEST_F(ForwardLaunches, AThinLastWaveTakesTheFirstQueries) {
  set_sizes(1, 16'384, 16'384, 16, 16);
  const auto [body, tail, merge] = run<ForwardParams, ForwardParams, CombineParams>({"forward", "forward", "combine"});
  const int tail_queries = merge.params.tokens;
  EXPECT_EQ(decoded(tail.params.q).data, args_.q.data);
  EXPECT_EQ(decoded(tail.params.q).sizes[2], tail_queries);
  EXPECT_EQ(decoded(body.params.q).data, static_cast<u16*>(args_.q.data) + tail_queries * args_.q.strides[1]);
  EXPECT_EQ(decoded(body.params.q).sizes[2], 16'384 - tail_queries);
  EXPECT_EQ(body.params.out.data, static_cast<u16*>(args_.out.data) + tail_queries * args_.out.strides[1]);
  expect_in_workspace({{body.params.tickets.counter, sizeof(Tickets::Counter)},
                       {tail.params.tickets.counter, sizeof(Tickets::Counter)},
                       {tail.params.out.data, 4 * merge.params.parts * merge.params.out_part_stride},
                       {tail.params.lse.data, 4 * merge.params.parts * merge.params.lse_part_stride}});
}

TEST_F(ForwardLaunches, AMaskAndAnUnalignedBiasAreStagedFirst) {
  set_sizes(4, 2000, 1001, 8, 8);
  args_.mask = gpu({1, 1, 2000, 1001}, ONCHIP_BOOL);
  args_.bias = gpu({1, 8, 2000, 1001});
  using List = ListParams<ForwardWork>;
  const auto [prepare, align, screen, list, sort, forward] =
      run<PrepareMaskParams, AlignBiasParams, ScreenKeysParams, List, List, ForwardParams>(
          {"prepare_mask", "align_bias", "screen_keys", "list_blocks", "list_blocks", "forward"});
  const MaskParams& masks = forward.params.masks;
  EXPECT_EQ(prepare.params.dense.data, args_.mask.data);
  EXPECT_EQ(prepare.params.prepared.words, masks.mask.words);
  EXPECT_EQ(align.params.bias.data, args_.bias.data);
  EXPECT_EQ(align.params.copy.data, decoded(masks.bias).data);
  EXPECT_THAT(decoded(masks.bias).sizes, testing::ElementsAre(1008, 8, 2000, 4));
  EXPECT_EQ(decoded(masks.bias).stride_bytes[2], 0U) << "the batch stays broadcast";
  EXPECT_EQ(screen.params.spoilt.words, masks.spoilt.words);
  EXPECT_EQ(list.params.lists.words, masks.lists.words);
  EXPECT_TRUE(!list.params.across && sort.params.across);
  EXPECT_TRUE(list.params.runs_beside_previous && !sort.params.runs_beside_previous);
  expect_in_workspace({{forward.params.tickets.counter, sizeof(Tickets::Counter)},
                       {masks.mask.words, masks.mask.layout.bytes()},
                       {align.params.copy.data, 2 * 8 * 2000 * 1008},
                       {masks.lists.words, masks.lists.bytes()},
                       {masks.spoilt.words, 4 * 4 * 8 * ceil_div(1001, 32)}});
}

TEST_F(ForwardLaunches, Int8RoundsQItselfAndReadsWhatTheQuantiserWrote) {
  set_sizes(4, 2000, 2000, 16, 4);
  args_.causal = 1;
  args_.precision = ONCHIP_PRECISION_INT8;
  const auto [keys, values, forward] =
      run<QuantizeParams, QuantizeParams, ForwardParams>({"quantize", "quantize", "forward"});
  const QuantizeParams& made = keys.params;
  EXPECT_EQ(made.k.data, args_.k.data);
  EXPECT_EQ(made.v.data, args_.v.data);
  EXPECT_FALSE(made.follows_centres);
  EXPECT_GE(made.layout.slots, 4 * ceil_div(2000, kQuantizedBlockKeys));
  EXPECT_FALSE(made.follows_keys);
  EXPECT_TRUE(values.params.follows_keys);
  EXPECT_EQ(values.params.key_blocks, made.key_blocks);
  EXPECT_EQ(keys.blocks, made.layout.slots * 4);
  EXPECT_EQ(values.blocks, keys.blocks);
  EXPECT_EQ(forward.params.quantized.q.data, args_.q.data);
  EXPECT_THAT(decoded(forward.params.q).sizes, testing::ElementsAre(128, 16, 2000, 4));
  EXPECT_EQ(decoded(forward.params.k).data, made.keys);
  EXPECT_EQ(forward.params.quantized.key_blocks, made.key_blocks);
  expect_in_workspace({{forward.params.tickets.counter, sizeof(Tickets::Counter)},
                       {made.keys, made.layout.k_bytes()},
                       {made.values, made.layout.v_bytes()}});
}

TEST_F(ForwardLaunches, Fp8CentresVWithoutAMask) {
  set_sizes(4, 2000, 2000, 16, 4, 256);
  args_.precision = ONCHIP_PRECISION_FP8;
  args_.max_multiprocessors = 2;  // so that the tiles make whole waves
  const auto [centres, quantize, forward] =
      run<QuantizeParams, QuantizeParams, ForwardParams>({"value_centres", "quantize", "forward"});
  const QuantizeParams& made = quantize.params;
  EXPECT_TRUE(made.follows_centres);
  EXPECT_EQ(quantize.blocks, made.layout.slots * 2 * 4);
  EXPECT_EQ(forward.params.quantized.v_centres, centres.params.v_centres);
  EXPECT_EQ(forward.params.quantized.q.data, args_.q.data);
  expect_in_workspace({{forward.params.tickets.counter, sizeof(Tickets::Counter)},
                       {made.keys, made.layout.k_bytes()},
                       {made.values, made.layout.v_bytes()}});
}

TEST_F(ForwardLaunches, E4m3InputsAreReadWhereTheyLieButForV) {
  set_sizes(4, 2000, 2000, 16, 4);
  args_.causal = 1;
  args_.q.dtype = args_.k.dtype = args_.v.dtype = ONCHIP_FLOAT8_E4M3;
  args_.q_descale = args_.k_descale = args_.v_descale = gpu({4, 4}, ONCHIP_FLOAT32);
  const auto [quantize, forward] = run<QuantizeParams, ForwardParams>({"quantize", "forward"});
  EXPECT_EQ(quantize.blocks, quantize.params.layout.slots * 4);
  EXPECT_EQ(decoded(forward.params.q).data, args_.q.data);
  EXPECT_EQ(decoded(forward.params.k).data, args_.k.data);
  EXPECT_THAT(decoded(forward.params.k).sizes, testing::ElementsAre(128 / 2, 4, 2000, 4));
  EXPECT_EQ(static_cast<const void*>(forward.params.quantized.values), quantize.params.values);
  expect_in_workspace({{quantize.params.values, quantize.params.layout.v_bytes()}});
}

TEST_F(ForwardLaunches, AnEmptyCallLaunchesNothing) {
  set_sizes(2, 0, 100, 4, 4);
  launches<>({}, [&] { attention(args_); });
}

using Workspaces = WithFakeGpu;

TEST_F(Workspaces, AreRefusedBeforeAnyLaunchIfShortOrUnaligned) {
  set_sizes(1, 1, 100, 1, 1);
  const auto [data, bytes] = workspace_for(args_);
  const auto call = [&](void* workspace, size_t size) { return onchip_attention(&args_, workspace, size, stream_); };
  char* const start = static_cast<char*>(data);
  const size_t size = bytes;
  launches<>({}, [&] {
    EXPECT_TRUE(refused(call(start, size - 1), "workspace_bytes is 255; this call needs at least 256"));
    EXPECT_TRUE(refused(call(nullptr, size), "workspace is 0x0"));
    EXPECT_TRUE(refused(call(start + 128, size), "aligned to 256 bytes"));
  });
}

TEST_F(Workspaces, ComeFromOneCallOfAnAllocator) {
  struct Allocator {
    void* memory;
    std::vector<size_t> requests;
  } allocator{workspace_.data, {}};
  const onchip_allocator allocate = [](void* context, size_t bytes) {
    static_cast<Allocator*>(context)->requests.push_back(bytes);
    return static_cast<Allocator*>(context)->memory;
  };
  const auto call = [&] { return onchip_attention_allocating(&args_, allocate, &allocator, stream_); };
  set_sizes(1, 3, 65'536, 8, 2);
  const auto [forward] = launches<ForwardParams>({"forward", "combine"}, [&] { EXPECT_EQ(call(), ONCHIP_OK); });
  EXPECT_THAT(allocator.requests, testing::ElementsAre(workspace_size(args_)));
  EXPECT_EQ(forward.params.tickets.counter, workspace_.data);

  allocator.memory = nullptr;
  launches<>({}, [&] {
    EXPECT_TRUE(refused(call(), "allocate gave no workspace", ONCHIP_OUT_OF_MEMORY));
    EXPECT_TRUE(refused(onchip_attention_allocating(&args_, nullptr, nullptr, stream_), "allocate is null"));
    set_sizes(1, 0, 5, 1, 1);
    EXPECT_EQ(call(), ONCHIP_OK) << "an empty call asks for nothing";
  });
}

}  // namespace
}  // namespace onchip::test
