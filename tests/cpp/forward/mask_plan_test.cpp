// The work of calls with a mask or a bias, against brute force.
#include "gpu/plan/mask_plan.hpp"

#include <gtest/gtest.h>

#include "cpu/backend.hpp"
#include "gpu/plan/backward_plan.hpp"
#include "gpu/plan/forward_call.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "portable/mask/list_blocks_params.h"
#include "support/plan_random.hpp"
#include "support/plan_reference.hpp"

namespace onchip::plan_test {
namespace {

// Sequence, head, row and key.
using Element = std::array<int, 4>;

template <typename Visit>
void for_each_element(int sequence, const MaskPatch& patch, Visit visit) {
  for (int head = patch.heads.begin; head < patch.heads.end; ++head) {
    for (int row = std::max(patch.rows.begin, 0); row < patch.rows.end; ++row) {
      for (int key = std::max(patch.keys.begin, 0); key < patch.keys.end; ++key) visit({sequence, head, row, key});
    }
  }
}

// A few rectangles of kept keys, broadcast over random sides; and usually a bias.
class MaskedProblem {
 public:
  explicit MaskedProblem(int seed) : random_(seed) {
    const bool wide = random_.one_in(2);
    const int kv_heads = random_.between(1, 2);
    attention = dense_problem(random_.between(1, 3),
                              {random_.between(1, wide ? 40 : 400), random_.between(1, wide ? 2500 : 400)},
                              kv_heads * random_.pick({1, 1, 3}), kv_heads, random_.pick({64, 128, 256}));
    attention.visibility = random_.visibility(300);
    machine.sms = random_.pick({1, 132});
    if (!random_.one_in(4)) attention.bias = random_view(kBFloat16);
    attention.mask = random_view(ONCHIP_BOOL);

    const MaskLayout sides = plan::own_sides(attention.mask, attention);
    bytes_.resize(elements());
    attention.mask.data = bytes_.data();
    for (int i = 0; i < 3 * sides.planes(); ++i) {
      const int head = i % sides.heads;
      for_each_element(i / sides.heads % sides.batch, {0, {head, head + 1}, span(sides.queries), span(sides.keys)},
                       [&](Element at) { bytes_[in_mask(at)] = 1; });
    }
    prepared_.resize(sides.bytes() / sizeof(MaskCells));
    cpu::prepare_mask({ONCHIP_CPU, sides, attention.mask, prepared_.data()});
    mask = PreparedMask::at(prepared_.data(), sides);
  }

  [[nodiscard]] size_t elements() const { return plan::query_rows(attention) * attention.kv_tokens; }
  [[nodiscard]] bool keeps(Element at) const { return bytes_[in_mask(at)] != 0; }

  [[nodiscard]] size_t number(Element at) const {
    return ((at[0] * attention.heads + at[1]) * attention.q_tokens + at[2]) * size_t(attention.kv_tokens) + at[3];
  }

  View random_view(int dtype) {
    const auto stride = [&](i64 dense) { return random_.one_in(3) ? 0 : dense; };
    const i64 plane = i64{attention.q_tokens} * attention.kv_tokens;
    return {nullptr, dtype, stride(plane * attention.heads), stride(attention.kv_tokens), stride(plane), stride(1)};
  }

  Attention attention;
  Machine machine;
  PreparedMask mask;

 private:
  [[nodiscard]] i64 in_mask(Element at) const {
    return attention.mask.offset(at[0], at[2], at[1]) + at[3] * attention.mask.dim_stride;
  }

  Range span(int length) {
    const int begin = random_.between(0, length - 1);
    return {begin, random_.between(begin + 1, length)};
  }

  Random random_;
  std::vector<u8> bytes_;
  std::vector<MaskCells> prepared_;
};

// What the kernel list_blocks does, one block at a time, but with each line's tiles in reverse.
template <typename Tile, typename Work>
std::vector<int> make_lists(BlockLists& lists, const Work& work, const PreparedMask& mask) {
  std::vector<int> words(lists.bytes() / 4);
  lists.words = words.data();
  for (int number = 0; number < lists.count(); ++number) {
    const int line = lists.ranks.floor(number);
    const int rank = lists.ranks.remainder(number);
    Tile tile;
    work.describe(tile, lists.item(work.grid.sequences, line, rank));
    BlockList& list = lists.list(line, rank);
    list.rank = lists.ranks.value() - 1 - rank;
    const Range own = candidates(work, tile);
    for (int candidate = own.begin; candidate < own.end; ++candidate) {
      EXPECT_TRUE(candidate >= 0 && candidate < lists.capacity);
      const MaskPatch patch = patch_of(work, tile, candidate);
      const MaskContent content = mask.content(tile.sequence.index, patch);
      if (content.kept) list.blocks()[list.size++] = ListedBlock::of(patch.id, content.hidden);
    }
  }
  return words;
}

struct ListedCounts {
  int full = 0, partial = 0;
  size_t skipped = 0;  // visible elements
};

// `patch` gives what a listed block of a tile covers.
template <typename Tile, typename Patch>
void check_lists(const MaskedProblem& problem, const std::vector<Tile>& tiles, ListedCounts& counts, Patch patch) {
  const Attention& attention = problem.attention;
  std::vector<u8> visits(problem.elements());
  int faults = 0;
  for (const Tile& tile : tiles) {
    for (const ListedBlock block : std::span(tile.listed, tile.blocks)) {
      ++(block.partial() ? counts.partial : counts.full);
      for_each_element(tile.sequence.index, patch(tile, block.id()), [&](Element at) {
        ++visits.at(problem.number(at));
        faults += !block.partial() && !problem.keeps(at);
      });
    }
  }
  ASSERT_EQ(faults, 0) << "hidden keys in full blocks";
  const MaskPatch all{0, {0, attention.heads}, {0, attention.q_tokens}, {0, attention.kv_tokens}};
  for (int sequence = 0; sequence < attention.batch; ++sequence) {
    for_each_element(sequence, all, [&](Element at) {
      if (!sees(attention.visibility, {attention.q_tokens, attention.kv_tokens}, at[2], at[3])) return;
      const int count = visits[problem.number(at)];
      counts.skipped += count == 0;
      faults += count > 1 || (count == 0 && problem.keeps(at));
    });
  }
  ASSERT_EQ(faults, 0) << "kept keys that are not visited once";
}

TEST(MaskPlan, ForwardListsHoldEachKeptKeyOnceAndAlignTheBias) {
  ListedCounts counts;
  int split = 0, interleaved = 0;
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const MaskedProblem problem(seed);
    const ForwardWork work = one_launch(problem.attention, problem.machine).work;
    split += work.splits.value() > 1;
    interleaved += work.bias_sharers.value() > 1;
    BlockLists lists = plan::block_lists(problem.attention, work);
    const std::vector<int> words = make_lists<ForwardTile>(lists, work, problem.mask);
    const auto tiles = tiles_of<ForwardTile>(ArrangedForwardWork<true>{work, lists});
    ASSERT_NO_FATAL_FAILURE(check_lists(problem, tiles, counts, [&](const ForwardTile& tile, int key) {
      const int end = key + work.block_keys.value();
      if (problem.attention.bias.present() && end > 0) {
        EXPECT_EQ((problem.attention.kv_tokens - key) % kBiasAlignment, 0);
      }
      return MaskPatch{key,
                       shifted({0, work.gqa_heads}, tile.first_head),
                       shifted({0, work.tile_tokens()}, tile.first_token),
                       {key, end}};
    }));
  }
  EXPECT_GT(std::min({counts.full, counts.partial, split, interleaved}), 5) << "the random problems miss a case";
  EXPECT_GT(counts.skipped, 0U);
}

TEST(MaskPlan, BackwardListsHoldEachKeptKeyOnce) {
  ListedCounts counts;
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const MaskedProblem problem(seed);
    const plan::BackwardPlan plan = plan::plan_backward(backward_of(problem.attention), problem.machine);
    const BackwardWork work =
        plan.work_of(seed % 2 == 0 ? plan.passes.main : plan.passes.values.value_or(plan.passes.main));
    BlockLists lists = plan::block_lists(problem.attention, work);
    ASSERT_LE(plan.masks.lists_at + lists.bytes(), plan.workspace_bytes);
    const std::vector<int> words = make_lists<BackwardTile>(lists, work, problem.mask);
    const auto tiles = tiles_of<BackwardTile>(ListedBackwardWork<>{work, lists});
    ASSERT_NO_FATAL_FAILURE(check_lists(problem, tiles, counts, [&](const BackwardTile& tile, int block) {
      return MaskPatch{block, shifted({0, work.tile_heads}, tile.first_head),
                       shifted({0, work.block_rows.value()}, work.first_row(tile.sequence.lengths, block)),
                       shifted({0, kBackwardKeys}, tile.first_key)};
    }));
  }
  EXPECT_GT(std::min(counts.full, counts.partial), 5) << "the random problems miss a case";
  EXPECT_GT(counts.skipped, 0U);
}

TEST(MaskPlan, EachScoreAddsOnceToItsOwnPartOfTheBiasGradient) {
  int split = 0;
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    MaskedProblem problem(seed);
    Backward backward = backward_of(problem.attention);
    const View d_bias = backward.d_bias = problem.random_view(kFloat32);
    const BiasGradientWork work = plan::divide_bias_gradient(backward, problem.machine);
    split += work.splits > 1;
    const auto corner = [&](const BiasGradientWork::Place& at) {
      return d_bias.offset(at.sequence, at.first_row, at.head) + at.first_key * d_bias.dim_stride;
    };
    std::vector<u8> visits(problem.elements());
    for (int tile = 0; tile < work.tiles; ++tile) {
      const BiasGradientWork::Place own = work.place(tile, 0);
      ASSERT_LT(own.split, work.splits);
      for (int visit = own.split; visit < work.visits; visit += work.splits) {
        const BiasGradientWork::Place at = work.place(tile, visit);
        ASSERT_EQ(corner(at), corner(own));
        for_each_element(at.sequence,
                         {0,
                          {at.head, at.head + 1},
                          shifted({0, kBiasGradientRows}, at.first_row),
                          shifted({0, kBiasGradientKeys}, at.first_key)},
                         [&](Element element) { ++visits.at(problem.number(element)); });
      }
    }
    ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  }
  EXPECT_GT(split, 5) << "the random problems no longer test splits";
}

TEST(MaskPlan, CopiesOnlyABiasThatTmaCannotReadAndNeverExpandsIt) {
  const auto workspace = [](int keys, i64 token_stride) {
    Attention problem = dense_problem(64, {1024, keys}, 16, 16);
    const size_t without = plan::plan_forward_call(problem, {}).workspace_bytes;
    problem.bias = {.dtype = kBFloat16, .token_stride = token_stride, .dim_stride = 1};
    const size_t bit_for_each_key = sizeof(u32) * 64 * 16 * ceil_div(keys, 32);
    return plan::plan_forward_call(problem, {}).workspace_bytes - without - bit_for_each_key;
  };
  EXPECT_EQ(workspace(200, 200), 0U);
  EXPECT_EQ(workspace(200, 1 << 25), 0U);
  EXPECT_EQ(workspace(200, 0), 0U);
  for (const auto& [keys, token_stride] : {std::pair{197, 197}, {197, 200}, {200, 201}, {200, -200}}) {
    EXPECT_EQ(workspace(keys, token_stride), 1024U * 200 * 2) << keys << " keys, stride " << token_stride;
  }
}

TEST(MaskPlan, ABiasFitsSharedMemoryForEveryPairOfHeadDims) {
  for (int bits = 0; bits < 2 * kScoreKinds; ++bits) {
    for (int dims = 0; dims < 16 * 16; ++dims) {
      Attention problem =
          with_score(dense_problem(1, {1, 1}, 1, 1, 16 + dims / 16 * 16, 16 + dims % 16 * 16), score_numbered(bits));
      problem.bias.dtype = bits < kScoreKinds ? kBFloat16 : kFloat32;
      SCOPED_TRACE(testing::Message() << problem.head_dim << "/" << problem.v_head_dim << ", score kind " << bits);
      const plan::ForwardFamily family(problem, kHopper);
      for (const plan::ForwardChoice& choice : family.members()) {
        ASSERT_LE(choice.kernel.hopper().shared_bytes(), kHopper.shared_bytes);
      }
      const auto [main, values] = plan::backward_passes(backward_of(problem), kHopper);
      ASSERT_LE(std::max(main.shared_bytes(), values.value_or(main).shared_bytes()), kHopper.shared_bytes);
      ASSERT_TRUE(!main.tiling.lockstep || main.tiling.d_q_buffers > 0) << "consumers can only stage dQ";
    }
  }
}

}  // namespace
}  // namespace onchip::plan_test
