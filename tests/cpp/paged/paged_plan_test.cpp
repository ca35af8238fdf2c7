// The work of random paged plans, against brute force.
#include "gpu/plan/paged_plan.hpp"

#include <gmock/gmock.h>

#include <set>

#include "core/error.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "paged/paged_random.hpp"

namespace onchip::plan_test {
namespace {

constexpr int kSteps = 1000;

template <typename Check>
void for_random_steps(Offsets offsets, Check check) {
  int decoded = 0, prefilled = 0, shared = 0, unpaged = 0;
  for (int seed = 0; seed < kSteps; ++seed) {
    SCOPED_TRACE(seed);
    const RandomStep step(seed, offsets);
    const plan::PagedPlan plan = plan::plan_paged(step.paged, step.machine);
    ASSERT_NO_FATAL_FAILURE(check(step, plan));
    decoded += plan.decode.blocks > 0;
    prefilled += plan.prefill.blocks > 0;
    unpaged += plan.unpaged.has_value();
    shared += plan.prefix.forward.blocks > 0;
  }
  EXPECT_GE(std::min({decoded, prefilled, shared}), 20) << "the random steps no longer reach every kernel";
  EXPECT_GT(unpaged, 0);
}

std::vector<ForwardTile> tiles_in(const plan::ForwardPlan& plan) {
  return plan.blocks > 0 ? tiles_of<ForwardTile>(plan.work) : std::vector<ForwardTile>{};
}

std::vector<ForwardTile> prefill_tiles(const plan::PagedPlan& plan) { return tiles_in(plan.prefill); }

void check_decode_parts(const RandomStep& step, const plan::PagedPlan& plan) {
  if (plan.decode.blocks == 0) return;
  const DecodeWork& work = plan.decode.work;
  const DecodeConfig& shape = plan.decode.config;
  ASSERT_LE(plan.decode.blocks, step.machine.sms);
  ASSERT_LE(work.workers.value() * work.worker_heads.value(), plan.decode.blocks * shape.warps / shape.head_warps);
  ASSERT_EQ(work.sets * work.worker_heads.value(), step.paged.attention.kv_heads);
  ASSERT_LE(work.head_rows(), shape.head_warps * kDecodeWarpRows);

  const std::vector<DecodedSet> sets = decoded_sets(work);
  std::set<int> slots;
  for (int index = 0; index < std::ssize(sets); ++index) {
    const auto& [list, parts] = sets[index];
    const DecodeSequence own = work.at(index / work.sets);
    const bool taken = work.takes(own.sequence.lengths);
    ASSERT_EQ(list.queries, taken ? own.sequence.lengths.queries : 0) << "list " << index;
    ASSERT_EQ(parts.size(), list.parts) << "list " << index;
    ASSERT_TRUE(own.steps == 0 || holds({0, step.paged.pages.capacity}, own.keys));
    int next = 0;
    for (int i = 0; i < std::ssize(parts); ++i) {
      ASSERT_TRUE(parts[i].steps.begin == next && parts[i].steps.size() > 0) << "list " << index << ", part " << i;
      next = parts[i].steps.end;
      ASSERT_EQ(parts[i].slot, list.first_slot + i);
      ASSERT_TRUE(parts[i].slot >= 0 && parts[i].slot < work.slots() && slots.insert(parts[i].slot).second);
    }
    ASSERT_EQ(next, taken ? ceil_div(own.keys.size(), shape.head_warps * shape.warp_keys) : 0) << "list " << index;
  }

  const int last_slot = static_cast<int>(work.slots() - 1);
  const size_t rows = 1 + work.part_row(last_slot, step.paged.attention.kv_heads - 1, work.head_rows() - 1);
  ASSERT_LE(plan.decode.lists_at + sizeof(PartList) * sets.size(), plan.decode.softmaxes_at);
  ASSERT_LE(plan.decode.softmaxes_at + sizeof(PartSoftmax) * rows, plan.decode.sums_at);
  ASSERT_LE(plan.decode.sums_at + sizeof(float) * rows * shape.padded(shape.v_dim), plan.workspace_bytes);
}

TEST(DecodeWork, RunsEachStepOnceIntoASlotOfItsOwn) { for_random_steps(Offsets::kSound, check_decode_parts); }

TEST(DecodeWork, StaysInsideTheTableAndTheWorkspaceWithBadLengths) {
  for_random_steps(Offsets::kBad, check_decode_parts);
}

TEST(DecodeWork, LeavesASharedPrefixOut) {
  for_random_steps(Offsets::kSound, [](const RandomStep& step, plan::PagedPlan plan) {
    if (plan.prefix.forward.blocks == 0) return;
    std::vector<SharedPrefix> prefixes(step.lengths.size());
    plan.decode.work.prefixes = prefixes.data();
    for (int i = 0; i < std::ssize(prefixes); ++i) {
      const Range whole = plan.decode.work.at(i).keys;
      prefixes[i].keys = std::max(step.lengths[i] - step.queries_of(i).size(), 0) / (1 + i % 3);
      const Range rest = plan.decode.work.at(i).keys;
      ASSERT_TRUE(rest.begin == prefixes[i].keys && rest.end == whole.end);
    }
    check_decode_parts(step, plan);
  });
}

// The keys that each row of the batch is given, by whichever kernel, and how many results it gets.
struct RowsServed {
  RowsServed(const Attention& problem, const std::vector<int>& lengths, const plan::PagedPlan& plan)
      : keys(static_cast<size_t>(all_queries(problem)) * problem.heads), results(keys.size()) {
    const auto serve = [&](const Sequence& sequence, Range tokens, Range heads, Range given, bool counts) {
      for (int token = std::max(tokens.begin, 0); token < tokens.end; ++token) {
        for (int head = heads.begin; head < heads.end; ++head) {
          const int row = (first_query(problem, sequence) + token) * problem.heads + head;
          keys.at(row).push_back(given);
          results.at(row) += counts;
        }
      }
    };
    const auto prefill = [&](plan::ForwardPlan forward, int parity) {
      // As if every second sequence had been copied.
      std::vector<int> own = lengths;
      for (int i = parity; forward.work.grid.skips_negative_lengths && i < problem.batch; i += 2) own[i] = -1;
      const ForwardWork& work = forward.work;
      forward.work.grid.sequences.kv_starts = own.data();
      for (const ForwardTile& tile : tiles_in(forward)) {
        serve(tile.sequence, shifted({0, work.tile_tokens()}, tile.first_token),
              shifted({0, work.gqa_heads}, tile.first_head),
              shifted({0, tile.blocks * work.block_keys.value()}, tile.first_key), tile.split == 0);
      }
    };
    prefill(plan.prefill, 0);
    if (plan.unpaged) prefill(plan.unpaged->forward, 1);
    for (int i = 0; i < problem.batch; ++i) {
      const DecodeSequence own = plan.decode.work.at(i);
      if (own.cost > 0) serve(own.sequence, {0, own.sequence.lengths.queries}, {0, problem.heads}, own.keys, true);
    }
  }

  std::vector<std::vector<Range>> keys;
  std::vector<int> results;
};

TEST(PagedPlan, GivesEachRowToOneKernelWithEachOfItsKeysOnce) {
  for_random_steps(Offsets::kSound, [](const RandomStep& step, const plan::PagedPlan& plan) {
    const Attention& problem = step.paged.attention;
    const RowsServed served(problem, step.lengths, plan);
    ASSERT_EQ(std::ranges::count(served.results, 1), std::ssize(served.results));
    for (int i = 0; i < problem.batch; ++i) {
      const Range queries = step.queries_of(i);
      for (int row = queries.begin * problem.heads; row < queries.end * problem.heads; ++row) {
        const int token = row / problem.heads - queries.begin;
        const Range seen = problem.visibility.keys_of(token, {queries.size(), step.lengths[i]});
        ASSERT_TRUE(seen.size() == 0 || covered_once(seen, served.keys[row])) << "row " << row;
      }
    }
  });
}

// The loader copies a run of keys from the page of its first key.
void check_runs(const RandomStep& step, const plan::PagedPlan& plan) {
  const Pages& pages = step.paged.pages;
  for (const plan::ForwardPlan* forward : {&plan.prefill, &plan.prefix.forward}) {
    if (forward->blocks == 0) continue;
    const int run = forward->work.key_grain.value();
    ASSERT_TRUE((run & (run - 1)) == 0 && forward->kernel.keys % run == 0) << run;
    ASSERT_TRUE(pages.size.value() % run == 0 || pages.capacity <= pages.size.value()) << run;
  }
  const int run = plan.prefill.work.key_grain.value();
  for (const ForwardTile& tile : prefill_tiles(plan)) {
    const Sequence& sequence = tile.sequence;
    ASSERT_TRUE(holds({0, all_queries(step.paged.attention)},
                      shifted({0, sequence.lengths.queries}, first_query(step.paged.attention, sequence))));
    ASSERT_TRUE(tile.first_seen >= 0 && holds({0, pages.capacity}, {0, sequence.lengths.keys}));
    ASSERT_EQ(tile.first_key % run, 0);
    ASSERT_LE(tile.first_key + tile.blocks * plan.prefill.kernel.hopper().tiling.keys,
              round_up(sequence.lengths.keys, run));
  }
}

TEST(PagedPlan, KeepsEachRunOfKeysInOnePage) {
  for (const Offsets offsets : {Offsets::kSound, Offsets::kBad}) for_random_steps(offsets, check_runs);
}

// All that sets the order in which a sequence's sums are taken: the kernel's shape, and where its keys are cut.
std::multiset<std::vector<int>> cuts_of(const plan::PagedPlan& plan, int sequence) {
  std::multiset<std::vector<int>> cuts;
  const DecodeWork& decode = plan.decode.work;
  if (plan.decode.blocks > 0 && decode.at(sequence).cost > 0) {
    const DecodeConfig& shape = plan.decode.config;
    cuts.insert({shape.head_warps, shape.warp_keys, plan.decode.part_lanes, plan.prefix.forward.blocks});
    const std::vector<DecodedSet> sets = decoded_sets(decode);
    for (const DecodePart& part : sets.at(static_cast<size_t>(sequence) * decode.sets).parts)
      cuts.insert({part.steps.begin, part.steps.end});
  }
  const ForwardTiling& tiling = plan.prefill.kernel.hopper().tiling;
  for (const ForwardTile& tile : prefill_tiles(plan)) {
    if (tile.sequence.index != sequence || tile.sequence.lengths.keys == 0) continue;
    cuts.insert({tiling.rows(), tiling.keys, tile.first_token, tile.first_head, tile.first_key, tile.blocks});
  }
  return cuts;
}

TEST(PagedPlan, CutsADeterministicSequenceAlikeInAnyBatchTableAndGpu) {
  for_random_steps(Offsets::kSound, [](const RandomStep& step, const plan::PagedPlan& plan) {
    const int last = step.paged.attention.batch - 1;
    if (!step.paged.attention.deterministic || step.lengths[last] == 0) return;
    Paged alone = step.paged;
    Attention& problem = alone.attention;
    problem.cu_seqlens_q = {};
    problem.batch = 1;
    problem.q_tokens = problem.max_q_len = step.queries_of(last).size();
    alone.pages.lengths = &step.lengths[last];
    for (const int spare_pages : {0, 50'000}) {
      alone.pages.capacity = (alone.pages.size.ceil(step.lengths[last]) + spare_pages) * alone.pages.size.value();
      problem.kv_tokens = problem.max_kv_len = alone.pages.capacity;
      ASSERT_EQ(cuts_of(plan::plan_paged(alone, {.sms = 20}), 0), cuts_of(plan, last)) << spare_pages;
    }
  });
}

TEST(PagedPlan, ChoosesAmongTheKernelsThatWereCompiledTogether) {
  for_random_steps(Offsets::kSound, [](const RandomStep& step, const plan::PagedPlan& plan) {
    const plan::ForwardFamily family(step.paged.attention, kHopper, plan::key_source(step.paged));
    for (const plan::ForwardPlan* forward : {&plan.prefill, &plan.prefix.forward}) {
      ASSERT_TRUE(forward->blocks == 0 ||
                  std::ranges::count(family.members(), forward->kernel, &plan::ForwardChoice::kernel) == 1);
    }
    ASSERT_EQ(std::ranges::count(plan::kHeadWarpCounts, plan.decode.config.head_warps), 1);
  });
}

TEST(PagedPlan, FitsSharedMemoryForEveryPairOfHeadDimsAndCache) {
  for (const CacheFormat cache : {kPlainCache, kStaticFp8Cache, kDynamicFp8Cache}) {
    const int step = cache == kPlainCache ? 8 : 16;
    for (int dim = step; dim <= 256; dim += step) {
      for (int v_dim = step; v_dim <= 256; v_dim += step) {
        SCOPED_TRACE(testing::Message() << dim << "/" << v_dim << ", cache kind " << cache);
        const Paged problem = paged_problem(dense_problem(1, {1, 16}, 1, 1, dim, v_dim), 16, cache);
        for (const int head_warps : plan::kHeadWarpCounts) {
          const DecodeConfig shape = plan::decode_config(problem, head_warps, kHopper).value();
          const int line_bytes = 2 * shape.warps * 32 * 4;  // that the kernel declares itself
          ASSERT_LE(shape.shared_bytes() + line_bytes, kHopper.shared_bytes) << head_warps;
          ASSERT_TRUE(shape.stages >= 2 && shape.warps % head_warps == 0) << head_warps;
        }
        const plan::ForwardFamily family(problem.attention, kHopper, plan::key_source(problem));
        for (const plan::ForwardChoice& choice : family.members())
          ASSERT_LE(choice.kernel.hopper().shared_bytes(), kHopper.shared_bytes);
      }
    }
  }
}

Paged fp8_prefill(int batch, Lengths lengths) {
  Paged paged = paged_problem(dense_problem(batch, lengths, 32, 8), 16, kStaticFp8Cache);
  paged.attention.visibility.right = 0;
  return paged;
}

Paged int8_step(int batch, Lengths lengths) {
  Paged paged = paged_problem(dense_problem(batch, lengths, 32, 8), 16, kDynamicFp8Cache);
  paged.attention.k.dtype = paged.attention.v.dtype = kInt8;
  return paged;
}

TEST(PagedPlan, GivesInt8AndOffsetKeysOnlyToKernelsThatRestoreThem) {
  const auto planned = [](const Paged& paged) { return plan::plan_paged(paged, {}); };
  const plan::PagedPlan drafts = planned(int8_step(128, {8, 4096}));
  EXPECT_EQ(drafts.tall_decode.blocks, 0);
  EXPECT_EQ(drafts.decode.config.source.format, kInt8Cache);
  EXPECT_FALSE(planned(int8_step(2, {63, 4096})).prefill.kernel.is_hopper());
  const plan::UnpagePlan copy = planned(int8_step(2, {64, 4096})).unpaged.value();
  EXPECT_EQ(copy.config.format, kInt8Cache);
  EXPECT_TRUE(copy.forward.kernel.is_hopper());

  const auto with_offset = [&](int queries) {
    Paged paged = fp8_prefill(2, {queries, 4096});
    paged.format.k_offset.dtype = kFloat32;
    return planned(paged);
  };
  EXPECT_TRUE(with_offset(1).decode.config.source.offset_keys);
  EXPECT_FALSE(with_offset(100).prefill.kernel.is_hopper());
  EXPECT_TRUE(with_offset(100).prefill.kernel.source.offset_keys);
  EXPECT_TRUE(with_offset(1000).unpaged.value().config.offset_keys);
}

TEST(PagedPlan, CopiesAnFp8CacheOnlyWhereThatRepaysItself) {
  const auto copies = [](const Paged& paged) { return plan::plan_paged(paged, {}).unpaged.has_value(); };
  Paged paged = fp8_prefill(2, {256, 4096});
  EXPECT_TRUE(copies(paged));
  EXPECT_FALSE(copies(fp8_prefill(2, {255, 4096})));
  EXPECT_FALSE(copies(paged_problem(dense_problem(2, {8192, 8192}, 32, 8), 16)));
  paged.attention.visibility.left = 100;
  EXPECT_FALSE(copies(paged));
  paged.attention.visibility.left = kOpenSide;
  paged.attention.deterministic = true;
  EXPECT_FALSE(copies(paged));
  Paged decode = fp8_prefill(256, {256, 4096});
  decode.attention.cu_seqlens_q.dtype = ONCHIP_INT32;
  EXPECT_FALSE(copies(decode)) << "a packed batch with a token for each sequence";
}

TEST(PagedPlan, TheCopyOfABatchThatIsNotPackedHasRoomForAnyLengths) {
  for (const Visibility visibility : {Visibility{}, Visibility{.left = 300}, Visibility{.chunk = 1000}}) {
    Paged paged = fp8_prefill(3, {301, 4096});
    paged.attention.visibility = visibility;
    paged.attention.max_kv_len = 1;
    const UnpageWork work = plan::plan_paged(paged, {}).unpaged.value().work;
    for (int keys = 1; keys <= 4096; ++keys) {
      const int runs = work.runs_of({301, keys}).size();
      ASSERT_TRUE(runs > 0 && 3 * runs <= work.room) << keys;
    }
  }
}

TEST(PagedPlan, TheCopyIsBoundedWhateverTheTableHasRoomFor) {
  Paged paged = fp8_prefill(1, {2048, 1 << 20});
  EXPECT_FALSE(plan::plan_paged(paged, {}).unpaged);
  paged.attention.cu_seqlens_q.dtype = ONCHIP_INT32;
  const plan::PagedPlan plan = plan::plan_paged(paged, {});
  EXPECT_EQ(plan.unpaged.value().work.room * kUnpagedRunKeys, 65'536);
  EXPECT_LT(plan.workspace_bytes, 270 << 20);
}

TEST(PagedPlan, LaunchesNothingWithoutRows) {
  for (const Attention& problem : {dense_problem(0, {1, 16}, 2, 2), dense_problem(2, {0, 16}, 2, 2)}) {
    const plan::PagedPlan plan = plan::plan_paged(paged_problem(problem, 16), {});
    EXPECT_EQ(plan.prefix.forward.blocks + plan.prefill.blocks + plan.decode.blocks, 0);
  }
}

TEST(PagedPlan, SharesOutTheLongestSequenceAndRefusesALineTooLongToCount) {
  RandomStep step(0);
  step.machine = {};
  step.lengths = {kMaxTokens};
  step.paged = paged_problem(dense_problem(1, {1, kMaxTokens}, 32, 8), 16);
  step.paged.pages.lengths = step.lengths.data();
  for (const bool deterministic : {false, true}) {
    step.paged.attention.deterministic = deterministic;
    const plan::PagedPlan plan = plan::plan_paged(step.paged, step.machine);
    ASSERT_GT(plan.decode.blocks, 0);
    check_decode_parts(step, plan);
  }
  step.paged.attention.batch = 1024;
  EXPECT_THAT([&] { plan::plan_paged(step.paged, step.machine); },
              testing::ThrowsMessage<Failure>(testing::HasSubstr("a narrower page_table")));
}

}  // namespace
}  // namespace onchip::plan_test
