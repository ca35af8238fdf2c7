// What the CPU writes into opaque operands, read back by the layouts' own rules, as a kernel would.
#include <set>

#include "common/mask_layout.h"
#include "cpu/backend.hpp"
#include "gpu/plan/common.hpp"
#include "support/cpu_fixture.hpp"

namespace onchip::cpu_test {
namespace {

template <typename T>
T stored_at(const std::vector<uint8_t>& bytes, int64_t array, int64_t index) {
  T value;
  std::memcpy(&value, &bytes.at(array + index * sizeof(T)), sizeof(T));
  return value;
}

TEST(CpuLayouts, APreparedMaskHasEveryBitAndCell) {
  constexpr MaskLayout kLayout = {1, 2, 70, 1100};
  // Cells of all three kinds, with a border inside the last word.
  const auto keeps = [](int head, int query, int key) { return (key > 15 * query + 40) == (head == 0); };
  std::vector<uint8_t> flags(2 * 70 * 1100);
  for (int at = 0; at < std::ssize(flags); ++at) flags[at] = keeps(at / 1100 / 70, at / 1100 % 70, at % 1100) ? 2 : 0;
  std::vector<uint8_t> bytes(kLayout.bytes(), 0x5A);
  cpu::prepare_mask({ONCHIP_CPU, {1, 2, 70, 1100}, {flags.data(), ONCHIP_BOOL, 0, 1100, 70 * 1100, 1}, bytes.data()});

  const PreparedMask mask = PreparedMask::at(bytes.data(), kLayout);
  for (int head = 0; head < 2; ++head) {
    for (int query = 0; query < 70; ++query) {
      for (int key = 0; key < 1100; ++key) {
        const u32 bits = mask.bits_from(mask.row(head, query), key);
        ASSERT_EQ((bits & 1) != 0, keeps(head, query, key));
        if (key + 31 >= 1120) continue;
        ASSERT_EQ(bits >> 31 != 0, keeps(head, query, std::min(key + 31, 1099)));
      }
    }
    for (const Range rows : {Range{0, 32}, Range{32, 70}, Range{64, 70}}) {
      for (int first = 0; first < 1100; first += 32) {
        const Range keys = {first, std::min(first + 96, 1100)};
        const std::set<bool> corners = {keeps(head, rows.begin, keys.end - 1), keeps(head, rows.end - 1, keys.begin)};
        EXPECT_EQ(mask.content(head, rows, keys).kept, corners.contains(true)) << first;
        EXPECT_EQ(mask.content(head, rows, keys).hidden, corners.contains(false)) << first;
      }
    }
  }
}

TEST(CpuLayouts, QuantizedValuesLieInBlocksCountedFromTheEnd) {
  Case problem({.queries = 4,
                .keys = 400,
                .kv_heads = 2,
                .v_dim = 24,
                .cu_seqlens_q = {0, 1, 2, 3, 4},
                .cu_seqlens_k = {3, 4, 4, 270, 398}});
  problem.v.for_each([&](Index index) { problem.v.set(index, 50 + problem.v.get(index)); });
  const Attention inputs = problem.forward();
  const QuantizedLayout layout = plan::quantized_layout(inputs);
  std::vector<uint8_t> q(layout.q_bytes(), 0xFF), k(layout.k_bytes(), 0xFF), v(layout.v_bytes(), 0xFF);
  cpu::quantize({inputs, q.data(), k.data(), v.data()}, cpu::chosen_tile_ops());

  for (int head = 0; head < 2; ++head) {
    for (int index = 0; index < 4; ++index) {
      const Sequence sequence = plan::sequences_of(inputs).piece(index);
      const int first_key = QuantizedLayout::first_key(sequence.lengths.keys);
      for (int key = first_key; key < sequence.lengths.keys; ++key) {
        const i64 slot =
            head * layout.slots + QuantizedLayout::first_slot(sequence, true) + (key - first_key) / kQuantizedBlockKeys;
        for (int at = 0; at < layout.v_columns; ++at) {
          const int in_block = layout.in_v_block((key - first_key) % kQuantizedBlockKeys, at);
          const double stored = decode_e4m3(v[layout.values_at(true) + slot * layout.v_block_bytes() + in_block]);
          if (key < 0 || at >= 24) {
            ASSERT_EQ(stored, 0);
            continue;
          }
          const double centre = stored_at<float>(v, layout.v_centres_at(), (index * 2 + head) * layout.v_columns + at);
          const double wanted = problem.v.get({0, sequence.kv_origin + key, head, at}) - centre;
          ASSERT_LT(std::abs(wanted), 4);
          ASSERT_NEAR(stored * std::exp2(stored_at<ValueBlock>(v, layout.value_blocks_at(true), slot).exponent), wanted,
                      std::abs(wanted) / 16 + 1e-4);
        }
      }
    }
  }
}

}  // namespace
}  // namespace onchip::cpu_test
