// What reaches the driver in backward calls.
#include "launch_fixture.hpp"
#include "portable/backward/params.h"
#include "portable/mask/function_params.h"
#include "portable/mask/list_blocks_params.h"
#include "portable/mask/params.h"
#include "sm90/backward/bias_gradient_params.h"
#include "sm90/backward/config.h"
#include "sm90/backward/params.h"
#include "support/sample_functions.hpp"

namespace onchip::test {
namespace {

class BackwardLaunches : public WithFakeGpu {
 protected:
  template <typename... Params>
  auto run(const std::vector<std::string>& names) {
    const auto like = [&](const onchip_tensor& of) {
      return gpu({of.shape[0], of.shape[1], of.shape[2], of.shape[3]});
    };
    gradients_.d_out = like(args_.out);
    gradients_.d_q = like(args_.q);
    gradients_.d_k = like(args_.k);
    gradients_.d_v = like(args_.v);
    return launches<Params...>(names, [&] { backward(gradients_, workspace_for(gradients_), stream_); });
  }

  // What every backward call keeps in its workspace.
  [[nodiscard]] std::vector<Region> regions(const PreprocessParams& first, const BackwardParams& main) const {
    const QuerySums& sums = main.d_q;
    const i64 rows = args_.q.shape[0] * args_.q.shape[1] * args_.q.shape[2];
    return {{first.counters, 4 * first.counter_count},
            {main.delta.data, 4 * rows},
            {main.softmaxes, i64{sizeof(RowSoftmax)} * rows},
            {sums.pairs, args_.q.shape[2] * sums.pairs_per_head * (args_.q.shape[3] / 64) * QuerySums::kPairBytes}};
  }

  BackwardArgs gradients_{args_};
};

TEST_F(BackwardLaunches, TheMainPassRunsBetweenPreprocessAndPostprocess) {
  set_sizes(1, 2000, 2100, 8, 8);
  const auto [first, main, last] = run<PreprocessParams, BackwardParams, PostprocessParams>(
      {"backward_preprocess", "backward", "backward_postprocess"});
  EXPECT_EQ(first.params.lead * PreprocessParams::kTokensPerGroup, 2000 * 8);
  EXPECT_EQ(first.params.softmax.warps, ceil_div(2000, 32) * 8);
  EXPECT_FALSE(main.params.runs_beside_previous);
  EXPECT_EQ(main.blocks, kSms);
  EXPECT_EQ(main.threads, 3 * kWarpgroupThreads);
  const int rows = main.params.work.block_rows.value();
  expect_map(main.params.q, args_.q, rows);
  expect_map(main.params.d_out, gradients_.d_out, rows);
  expect_map(main.params.k, args_.k, kBackwardKeys);
  expect_map(main.params.v, args_.v, kBackwardKeys);
  EXPECT_EQ(main.params.delta.data, first.params.delta.data);
  EXPECT_EQ(main.params.softmaxes, first.params.softmax.result);
  EXPECT_EQ(main.params.d_k.data, gradients_.d_k.data);
  EXPECT_EQ(main.params.d_v.data, gradients_.d_v.data);
  EXPECT_EQ(last.params.queries.sums.pairs, main.params.d_q.pairs);
  EXPECT_EQ(last.params.queries.d_q.data, gradients_.d_q.data);
  expect_in_workspace(regions(first.params, main.params));

  // The first kernel zeroes the counters of the second.
  const QuerySums& sums = main.params.d_q;
  EXPECT_EQ(static_cast<void*>(main.params.tickets.counter), first.params.counters);
  EXPECT_GT(sums.turns, first.params.counters);
  EXPECT_LE(sums.turns + 8 * sums.turns_per_head, sums.arrived);
  EXPECT_LE(sums.arrived + 8, first.params.counters + first.params.counter_count);
}

TEST_F(BackwardLaunches, EachHalfOfAWideHeadHasItsOwnTurns) {
  set_sizes(2, 2000, 2100, 8, 8, 512);
  const auto [first, values, main, last] = run<PreprocessParams, BackwardParams, BackwardParams, PostprocessParams>(
      {"backward_preprocess", "backward", "backward", "backward_postprocess"});
  EXPECT_EQ(values.cluster, 2);
  EXPECT_EQ(main.cluster, 2);
  EXPECT_EQ(main.blocks, kSms);
  expect_in_workspace(regions(first.params, main.params));
  const QuerySums& sums = main.params.d_q;
  EXPECT_LE(sums.turns + 16 * sums.turns_per_head, sums.arrived);
  EXPECT_EQ(last.params.queries.dim, 256);
}

TEST_F(BackwardLaunches, KeysAreCentredOnlyIfTheyAreAllThere) {
  const auto run_with = [&](bool all_keys, float softcap) {
    set_sizes(3, 500, 500, 8, 2);
    gradients_.all_keys = all_keys;
    args_.softcap = softcap;
    return run<PreprocessParams, BackwardParams, PostprocessParams>(
        {"backward_preprocess", "backward", "backward_postprocess"});
  };
  for (const auto& [first, main, last] : {run_with(false, 0), run_with(true, 30)}) {
    EXPECT_EQ(first.params.centres.warps, 0);
    EXPECT_EQ(first.threads, 32 * first.params.row_warps);
    EXPECT_EQ(main.params.centres.channels, nullptr);
  }
  const auto [first, main, last] = run_with(true, 0);
  const KeyCentres& centres = main.params.centres;
  EXPECT_EQ(first.params.centres.warps * KeyCentres::kGroupChannels, 3 * 2 * 128);
  EXPECT_GT(first.threads, 32 * first.params.row_warps);
  EXPECT_EQ(first.params.centres.result.channels, centres.channels);
  EXPECT_EQ(last.params.queries.centres.flags, centres.flags);
  std::vector<Region> used = regions(first.params, main.params);
  used.insert(used.end(), {{centres.channels, 2 * 3 * 2 * 128}, {centres.flags, first.params.centres.warps}});
  expect_in_workspace(used);
}

TEST_F(BackwardLaunches, SpareSmsComputeDeltasBesideTheMainPass) {
  set_sizes(16, 1024, 1024, 16, 16);
  const auto [first, deltas, main, last] = run<PreprocessParams, PreprocessParams, BackwardParams, PostprocessParams>(
      {"backward_preprocess", "backward_preprocess", "backward", "backward_postprocess"});
  constexpr int kRows = 16 * 1024 * 16;
  EXPECT_EQ(first.params.pending_count, kRows);
  EXPECT_EQ(first.params.lead + first.params.staying, 0) << "a delta could be overwritten with the mark";
  EXPECT_EQ(deltas.params.counter_count + deltas.params.pending_count + deltas.params.softmax.warps, 0);
  EXPECT_EQ(deltas.params.order.size * PreprocessParams::kTokensPerGroup, kRows);
  EXPECT_GT(deltas.params.staying, 0);
  EXPECT_EQ(deltas.params.staying + main.blocks, deltas.blocks);
  EXPECT_TRUE(main.params.runs_beside_previous);
  const PostprocessParams::Queries& queries = last.params.queries;
  EXPECT_EQ(queries.sums.arrived, main.params.d_q.arrived);
  EXPECT_EQ(last.blocks * PostprocessParams::kWarps * PostprocessParams::kHeadsPerWarp * queries.tokens_per_warp,
            kRows);
}

TEST_F(BackwardLaunches, WideHeadsTakeTwoPassesAndFewKeysAreSplit) {
  set_sizes(1, 32'768, 100, 2, 2, 256);
  const auto [first, values, main, last] = run<PreprocessParams, BackwardParams, BackwardParams, PostprocessParams>(
      {"backward_preprocess", "backward", "backward", "backward_postprocess"});
  const int splits = main.params.work.splits.value();
  EXPECT_GT(splits, 1);
  EXPECT_EQ(main.threads, values.threads + kWarpgroupThreads);
  EXPECT_NE(values.kernel.image, main.kernel.image);
  EXPECT_NE(values.params.tickets.counter, main.params.tickets.counter);
  expect_map(values.params.q, args_.q, values.params.work.block_rows.value());
  EXPECT_EQ(last.params.keys.parts, main.params.d_k.data);
  EXPECT_EQ(last.params.values.parts, values.params.d_v.data);
  EXPECT_EQ(last.params.values.count, splits);
  EXPECT_EQ(last.params.values.result.data, gradients_.d_v.data);
  std::vector<Region> used = regions(first.params, main.params);
  for (const float* parts : {last.params.keys.parts, last.params.values.parts}) {
    used.push_back({parts, 4 * splits * 100 * 2 * 256});
  }
  expect_in_workspace(used);
}

TEST_F(BackwardLaunches, ABroadcastBiasGetsItsGradientInParts) {
  set_sizes(16, 256, 256, 16, 16);
  args_.mask = gpu({16, 1, 1, 256}, ONCHIP_BOOL);
  args_.bias = gpu({1, 1, 256, 256});
  gradients_.d_bias = gpu({1, 1, 256, 256});
  args_.deterministic = 1;
  using List = ListParams<BackwardWork>;
  const auto [prepare, screen, first, list, turns, main, last, bias, sum] =
      run<PrepareMaskParams, ScreenKeysParams, PreprocessParams, List, List, BackwardParams, PostprocessParams,
          BiasGradientParams, PostprocessParams>({"prepare_mask", "screen_keys", "backward_preprocess", "list_blocks",
                                                  "list_blocks", "backward", "backward_postprocess", "bias_gradient",
                                                  "backward_postprocess"});
  const MaskParams& masks = main.params.masks;
  EXPECT_EQ(decoded(masks.bias).data, args_.bias.data) << "an aligned bias is read where it lies";
  EXPECT_EQ(first.params.softmax.mask.words, prepare.params.prepared.words);
  EXPECT_EQ(turns.params.lists.words, masks.lists.words);
  EXPECT_EQ(sum.params.keys.parts, bias.params.result.data);
  EXPECT_EQ(sum.params.keys.result.data, gradients_.d_bias.data);
  std::vector<Region> used = regions(first.params, main.params);
  used.insert(used.end(), {{masks.mask.words, masks.mask.layout.bytes()},
                           {masks.lists.words, masks.lists.bytes()},
                           {masks.spoilt.words, 4 * screen.params.warps},
                           {bias.params.result.data, 4 * sum.params.keys.count * 256 * 256}});
  expect_in_workspace(used);
}

TEST_F(BackwardLaunches, ACapturedTensorIsSummedInZeroedWorkspace) {
  set_sizes(2, 1000, 1000, 8, 8);
  SampleFunctions sample;
  sample.table = gpu({8, 999}, ONCHIP_FLOAT32);
  sample.document = gpu({1000}, ONCHIP_INT64);
  const FunctionArgs score = SampleFunctions::for_c(sample.score()), mask = SampleFunctions::for_c(sample.mask());
  const onchip_tensor d_table = gpu({8, 999}, ONCHIP_FLOAT32);
  args_.score_mod = &score;
  args_.mask_mod = &mask;
  gradients_.d_score_tensors = &d_table;
  using List = ListParams<BackwardWork>;
  const auto [summarise, screen, first, list, bits, main, last, learn, finish] =
      run<SummariseParams, ScreenKeysParams, PreprocessParams, List, List, BackwardParams, PostprocessParams,
          BiasGradientParams, FinishCapturedParams>({"summarise", "screen_keys", "backward_preprocess", "list_blocks",
                                                     "list_blocks", "backward", "backward_postprocess", "bias_gradient",
                                                     "finish_captured"});
  const BlockLists& lists = main.params.masks.lists;
  EXPECT_EQ(lists.lines(), lists.tracks.value()) << "the sequences share their lists";
  EXPECT_EQ(bits.params.lists.bits.words, lists.bits.words);
  EXPECT_EQ(summarise.params.tensor.data, sample.document.data);
  EXPECT_EQ(finish.params.sums.words, learn.params.captured.words);
  EXPECT_EQ(finish.params.gradient.data, d_table.data);
  EXPECT_LE(learn.params.captured.words + 8 * 999, first.params.counters + first.params.counter_count);
  expect_in_workspace({{learn.params.captured.words, 4 * 8 * 999},
                       {lists.words, lists.bytes()},
                       {main.params.masks.spoilt.words, 4 * screen.params.warps},
                       {summarise.params.tensor.summary, 16 * ceil_div(1000, 32)}});
}

}  // namespace
}  // namespace onchip::test
