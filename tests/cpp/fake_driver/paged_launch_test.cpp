// What reaches the driver in paged attention and append.
#include "launch_fixture.hpp"
#include "portable/append/params.h"
#include "portable/decode/params.h"
#include "portable/unpage/params.h"
#include "sm90/forward/params.h"
#include "sm90/mla/params.h"

namespace onchip::test {
namespace {

// 16 sequences, with room for 256 pages of 16 tokens each.
class PagedLaunches : public WithFakeGpu {
 protected:
  PagedLaunches() {
    args_.k = gpu({5000, 16, 8, 128});
    args_.v = gpu({5000, 16, 8, 128});
    args_.q = gpu({16, 1, 32, 128});
    args_.out = gpu({16, 1, 32, 128});
    args_.causal = 1;
    paged_.page_table = gpu({16, 256}, ONCHIP_INT32);
    paged_.kv_lens = gpu({16}, ONCHIP_INT32);
  }

  template <typename... Params>
  auto run(const std::vector<std::string>& names) {
    return launches<Params...>(names, [&] { paged_attention(paged_, workspace_for(paged_), stream_); });
  }

  // Three for each sequence.
  AppendArgs new_tokens() {
    AppendArgs tokens;
    tokens.k = gpu({16, 3, 8, 128});
    tokens.v = gpu({16, 3, 8, 128});
    tokens.k_cache = args_.k;
    tokens.v_cache = args_.v;
    tokens.page_table = paged_.page_table;
    tokens.kv_lens = paged_.kv_lens;
    tokens.k_scale = paged_.k_scale;
    tokens.v_scale = paged_.v_scale;
    tokens.k_offset = paged_.k_offset;
    return tokens;
  }

  static std::vector<Region> regions(const DecodeParams& decode) {
    const DecodeWork& work = decode.work;
    const i64 rows = work.slots() * work.worker_heads.value() * work.head_rows();
    return {{decode.parts.lists, i64{sizeof(PartList)} * 16 * work.sets},
            {decode.parts.softmaxes, i64{sizeof(PartSoftmax)} * rows},
            {decode.parts.sums, 4 * rows * 128}};
  }

  PagedArgs paged_{args_};
};

TEST_F(PagedLaunches, DecodeAndItsMergeCanShareAnSm) {
  const auto [decode, merge] = run<DecodeParams, DecodeCombineParams>({"decode", "decode_combine"});
  EXPECT_EQ(decode.blocks, kSms);
  EXPECT_EQ(decode.kernel.shared_percent, 100);
  EXPECT_EQ(merge.kernel.shared_percent, 100);
  EXPECT_EQ(decode.params.q.data, args_.q.data);
  EXPECT_EQ(decode.params.k.data, args_.k.data);
  EXPECT_EQ(decode.params.v.data, args_.v.data);
  EXPECT_EQ(decode.params.pages.table, paged_.page_table.data);
  EXPECT_EQ(decode.params.pages.lengths, paged_.kv_lens.data);
  EXPECT_FALSE(decode.params.has_inputs);
  EXPECT_EQ(merge.params.parts.sums, decode.params.parts.sums);
  EXPECT_EQ(merge.params.out.data, args_.out.data);
  expect_in_workspace(regions(decode.params));
}

TEST_F(PagedLaunches, AMixedBatchRunsPrefillByTmaAndThenDecode) {
  args_.q = gpu({4096, 32, 128});
  args_.out = gpu({4096, 32, 128});
  args_.cu_seqlens_q = gpu({17}, ONCHIP_INT32);
  const auto [prefill, decode, merge] =
      run<ForwardParams, DecodeParams, DecodeCombineParams>({"forward", "decode", "decode_combine"});
  expect_map(prefill.params.k, args_.k, 16);
  expect_map(prefill.params.v, args_.v, 16);
  expect_map(prefill.params.paged.single_values, args_.v, 1);
  EXPECT_EQ(prefill.params.work.grid.skipped_queries, decode.params.work.most_queries);
  EXPECT_TRUE(decode.params.has_inputs);
  EXPECT_EQ(merge.blocks, merge.params.combining_ctas + 16) << "a block checks each sequence's pages";
  std::vector<Region> used = regions(decode.params);
  used.push_back({prefill.params.tickets.counter, sizeof(Tickets::Counter)});
  expect_in_workspace(used);
}

TEST_F(PagedLaunches, LongPrefillsReadACopyOfAnFp8CacheAndTheOthersTheCache) {
  args_.q = gpu({4096, 32, 128});
  args_.out = gpu({4096, 32, 128});
  args_.cu_seqlens_q = gpu({17}, ONCHIP_INT32);
  args_.k = gpu({5000, 16, 8, 128}, ONCHIP_FLOAT8_E4M3);
  args_.v = gpu({5000, 16, 8, 128}, ONCHIP_FLOAT8_E4M3);
  paged_.k_scale = gpu({5000, 16, 8}, ONCHIP_FLOAT32);
  paged_.v_scale = gpu({5000, 16, 8}, ONCHIP_FLOAT32);
  const auto [unpage, direct, copied, decode, merge] =
      run<UnpageParams, ForwardParams, ForwardParams, DecodeParams, DecodeCombineParams>(
          {"unpage", "forward", "forward", "decode", "decode_combine"});
  const UnpagedTables& tables = unpage.params.tables;
  EXPECT_EQ(unpage.params.v.numbers.data, args_.v.data);
  EXPECT_EQ(unpage.params.v.scales.data, paged_.v_scale.data);
  EXPECT_EQ(direct.params.paged.k.data, args_.k.data);
  EXPECT_EQ(direct.params.work.grid.sequences.kv_starts, tables.other_lengths);
  EXPECT_EQ(decoded(copied.params.k).data, unpage.params.k_copy);
  EXPECT_EQ(decoded(copied.params.v).data, unpage.params.v_copy);
  EXPECT_EQ(copied.params.paged.pages.table, tables.counting);
  EXPECT_EQ(copied.params.paged.table_rows, tables.table_rows);
  EXPECT_EQ(copied.params.work.grid.sequences.kv_starts, tables.copied_lengths);
  EXPECT_EQ(merge.params.work.sequences.kv_starts, paged_.kv_lens.data) << "the check reads the caller's lengths";
  const i64 runs = unpage.params.work.room, copy_bytes = runs * kUnpagedRunKeys * 8 * 128 * 2;
  std::vector<Region> used = regions(decode.params);
  used.insert(used.end(), {{direct.params.tickets.counter, sizeof(Tickets::Counter)},
                           {copied.params.tickets.counter, sizeof(Tickets::Counter)},
                           {tables.counting, 4 * runs},
                           {tables.table_rows, 4 * 16},
                           {tables.copied_lengths, 4 * 16},
                           {tables.other_lengths, 4 * 16},
                           {unpage.params.k_copy, copy_bytes},
                           {unpage.params.v_copy, copy_bytes}});
  expect_in_workspace(used);
}

TEST_F(PagedLaunches, ManyRowsOfAKvHeadDecodeOnTheMlaKernel) {
  args_.q = gpu({16, 8, 32, 128});
  args_.out = gpu({16, 8, 32, 128});
  const auto [tall, combine] = run<MlaParams, MlaCombineParams>({"mla", "mla_combine"});
  expect_map(tall.params.k_map, args_.k, 16);
  expect_map(tall.params.v_map, args_.v, 16);
  EXPECT_FALSE(tall.params.follows_forward);

  args_.q = gpu({128, 32, 128});
  args_.out = gpu({128, 32, 128});
  args_.cu_seqlens_q = gpu({17}, ONCHIP_INT32);
  args_.max_seqlen_q = 8;
  const auto [prefill, check, packed, its_combine] =
      run<ForwardParams, DecodeCombineParams, MlaParams, MlaCombineParams>(
          {"forward", "decode_combine", "mla", "mla_combine"});
  EXPECT_EQ(prefill.params.work.grid.skipped_queries, 16);
  EXPECT_EQ(check.params.work.most_queries, 16);
  EXPECT_EQ(packed.params.work.most_queries, 16);
  EXPECT_TRUE(packed.params.follows_forward);
}

TEST_F(PagedLaunches, SharedPrefixesAreFoundAndReadBeforeDecode) {
  paged_.share_prefixes = 1;
  const auto [match, group, forward, decode, merge] =
      run<PrefixParams, PrefixParams, ForwardParams, DecodeParams, DecodeCombineParams>(
          {"prefix", "prefix", "forward", "decode", "decode_combine"});
  const PrefixParams& found = group.params;
  EXPECT_EQ(match.blocks, 16);
  EXPECT_EQ(decoded(forward.params.q).data, found.gathered.data);
  EXPECT_EQ(forward.params.paged.table_rows, found.table_rows);
  EXPECT_EQ(decode.params.work.prefixes, found.prefixes);
  EXPECT_EQ(merge.params.prefix_outs, forward.params.out.data);
  const i64 part_rows = merge.params.prefix_splits * merge.params.prefix_rows;
  std::vector<Region> used = regions(decode.params);
  used.insert(used.end(), {{forward.params.tickets.counter, sizeof(Tickets::Counter)},
                           {forward.params.out.data, 4 * part_rows * 128},
                           {forward.params.lse.data, 4 * part_rows},
                           {found.matches, 16 * sizeof(PrefixParams::Match)},
                           {found.prefixes, 16 * sizeof(SharedPrefix)},
                           {found.starts, 4 * 17},
                           {found.lengths, 4 * 16},
                           {found.table_rows, 4 * 16},
                           {found.gathered.data, 2 * 16 * 32 * 128}});
  expect_in_workspace(used);
}

TEST_F(PagedLaunches, AppendHasAWarpForEveryFewHeadsOfEachToken) {
  const AppendArgs tokens = new_tokens();
  const auto [append] = launches<AppendParams>({"append"}, [&] { append_kv(tokens, stream_); });
  EXPECT_EQ(append.params.warps * append.params.k.heads_per_warp(), 16 * 3 * (8 + 8));
  EXPECT_EQ(append.blocks * append.threads, 32 * append.params.warps);
  EXPECT_EQ(append.params.k.from.data, tokens.k.data);
  EXPECT_EQ(append.params.k.to.data, args_.k.data);
  EXPECT_EQ(append.params.v.from.data, tokens.v.data);
  EXPECT_EQ(append.params.v.to.data, args_.v.data);
  EXPECT_EQ(append.params.pages.capacity, 256 * 16);
}

TEST_F(PagedLaunches, PrecompilingServesAppendToo) {
  const auto entries = [&] { return std::distance(std::filesystem::recursive_directory_iterator(cache_), {}); };
  for (const onchip_dtype dtype : {ONCHIP_BFLOAT16, ONCHIP_FLOAT8_E4M3, ONCHIP_INT8}) {
    args_.k.dtype = args_.v.dtype = dtype;
    if (dtype != ONCHIP_BFLOAT16) {
      paged_.k_scale = gpu({5000, 16, 8}, ONCHIP_FLOAT32);
      paged_.v_scale = gpu({5000, 16, 8}, ONCHIP_FLOAT32);
    }
    if (dtype == ONCHIP_INT8) paged_.k_offset = gpu({8, 128}, ONCHIP_FLOAT32);
    precompile(paged_);
    const auto before = entries();
    launches<AppendParams>({"append"}, [&] { append_kv(new_tokens(), stream_); });
    EXPECT_EQ(entries(), before) << "dtype " << dtype;
  }
}

}  // namespace
}  // namespace onchip::test
