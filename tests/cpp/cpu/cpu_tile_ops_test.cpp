#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "support/cpu_fixture.hpp"

namespace onchip::cpu_test {
namespace {

using CpuTileOps = CpuTest;
INSTANTIATE_TEST_SUITE_P(Isa, CpuTileOps, instruction_sets(), name_of);

constexpr int kPatterns = 1 << 16;

// A stride of 1 takes the vector conversions, and any other the scalar ones.
TEST_P(CpuTileOps, WidensEvery16BitValue) {
  std::vector<uint16_t> patterns(kPatterns);
  std::iota(patterns.begin(), patterns.end(), 0);
  std::vector<float> widened(kPatterns);
  for (const int dtype : {ONCHIP_FLOAT16, ONCHIP_BFLOAT16}) {
    for (const int stride : {1, -1}) {
      uint16_t* first = stride == 1 ? &patterns.front() : &patterns.back();
      ops().load({first, dtype, 0, stride}, 1, kPatterns, {widened.data(), 0});
      for (int at = 0; at < kPatterns; ++at) {
        const double wanted = decode_16_bits(dtype, first[at * stride]);
        ASSERT_TRUE(widened[at] == wanted || (std::isnan(wanted) && std::isnan(widened[at]))) << at;
      }
    }
  }
}

TEST_P(CpuTileOps, NarrowsToNearestEven) {
  std::vector<float> values = {INFINITY, -INFINITY, NAN, 65519.99F, 65520, 3.4e38F, 1e-45F};
  for (const int dtype : {ONCHIP_FLOAT16, ONCHIP_BFLOAT16}) {
    for (int bits = 0; bits + 1 < kPatterns; ++bits) {
      const auto tie = static_cast<float>((decode_16_bits(dtype, bits) + decode_16_bits(dtype, bits + 1)) / 2);
      values.insert(values.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    std::vector<uint16_t> narrowed(values.size());
    for (const int stride : {1, -1}) {
      uint16_t* first = stride == 1 ? &narrowed.front() : &narrowed.back();
      ops().store(values.data(), 1, std::ssize(values), {first, dtype, 0, stride}, false);
      for (int at = 0; at < std::ssize(values); ++at) {
        if (std::isnan(values[at])) {
          ASSERT_TRUE(std::isnan(decode_16_bits(dtype, first[at * stride])));
        } else {
          ASSERT_EQ(first[at * stride], encode_16_bits(dtype, values[at])) << values[at];
        }
      }
    }
  }
}

TEST_P(CpuTileOps, WidensAndScalesEveryE4M3Code) {
  std::array<uint8_t, 256> codes;
  std::iota(codes.begin(), codes.end(), 0);
  std::array<float, 256> widened;
  const float scale = 3;
  for (const int stride : {1, -1}) {
    uint8_t* first = stride == 1 ? &codes.front() : &codes.back();
    ops().load({first, ONCHIP_FLOAT8_E4M3, 0, stride, &scale}, 1, 256, {widened.data(), 0});
    for (int at = 0; at < 256; ++at) {
      const double wanted = scale * decode_e4m3(first[at * stride]);
      ASSERT_TRUE(widened[at] == wanted || (std::isnan(wanted) && std::isnan(widened[at]))) << at;
    }
  }
}

TEST_P(CpuTileOps, NarrowsToTheNearestEvenInt8AndWidensAgain) {
  std::vector<float> values = {INFINITY, -INFINITY, 3e38F, NAN};
  for (int quarters = -520; quarters <= 520; ++quarters) values.push_back(static_cast<float>(quarters) / 4);
  std::vector<int8_t> narrowed(values.size());
  std::vector<float> widened(values.size() + cpu::kMaxLanes);
  const float scale = 3;
  for (const int stride : {1, -1}) {
    int8_t* first = stride == 1 ? &narrowed.front() : &narrowed.back();
    ops().store(values.data(), 1, std::ssize(values), {first, ONCHIP_INT8, 0, stride}, false);
    ops().load({first, ONCHIP_INT8, 0, stride, &scale}, 1, std::ssize(values), {widened.data(), 0});
    for (int at = 0; at < std::ssize(values); ++at) {
      const float wanted = std::isnan(values[at]) ? 0 : std::nearbyint(std::clamp(values[at], -127.0F, 127.0F));
      ASSERT_EQ(first[at * stride], wanted) << values[at];
      ASSERT_EQ(widened[at], scale * wanted) << values[at];
    }
  }
}

TEST_P(CpuTileOps, NarrowsToTheNearestEvenE4M3AndSaturates) {
  std::vector<float> values = {464, 480, 3e38F, INFINITY, -INFINITY, NAN, 1e-45F};
  std::vector<uint8_t> wanted = {0x7E, 0x7E, 0x7E, 0x7E, 0xFE, 0x7F, 0};
  for (int code = 0; code < 0xFE; ++code) {
    if (code == 0x7E || code == 0x7F) continue;
    const auto exact = static_cast<float>(decode_e4m3(code));
    const auto tie = static_cast<float>((exact + decode_e4m3(code + 1)) / 2);
    values.insert(values.end(), {exact, std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 2 * tie)});
    for (const int step : {0, 0, code % 2, 1}) wanted.push_back(code + step);
  }
  std::vector<uint8_t> narrowed(values.size());
  ops().store(values.data(), 1, std::ssize(values), {&narrowed.front(), ONCHIP_FLOAT8_E4M3, 0, 1}, false);
  EXPECT_EQ(narrowed, wanted);
  ops().store(values.data(), 1, std::ssize(values), {&narrowed.back(), ONCHIP_FLOAT8_E4M3, 0, -1}, false);
  EXPECT_TRUE(std::equal(wanted.begin(), wanted.end(), narrowed.rbegin()));
}

constexpr int kSampleKeys = 200;
constexpr int kSamples = kSampleKeys * cpu::kPanelRows;

cpu::Panel full_panel() {
  cpu::Panel panel = {};
  panel.rows = cpu::kPanelRows;
  return panel;
}

TEST_P(CpuTileOps, ExponentiatesWithinRounding) {
  std::vector<float> scores(kSamples);
  for (int at = cpu::kPanelRows; at < kSamples; ++at) scores[at] = -100.0F * at / kSamples;
  std::vector<float> weights = scores;
  cpu::RunningSoftmax softmax = {};
  cpu::PerRow<float> rescale;
  ops().advance_softmax(full_panel(), {weights.data(), {0, kSampleKeys}}, softmax, rescale);
  EXPECT_EQ(weights[0], 1);
  for (int at = 0; at < kSamples; ++at) {
    const double wanted = std::exp(double{scores[at]});
    ASSERT_NEAR(weights[at], wanted, wanted * 1e-7 * (2 - scores[at]) + 1e-38) << scores[at];
  }
}

TEST_P(CpuTileOps, CapsWithASmallRelativeErrorAtAnyMagnitude) {
  std::vector<float> scores(kSamples);
  for (int at = 0; at < kSamples; ++at) scores[at] = std::pow(1.005, at - kSamples * 0.7) * (at % 2 == 0 ? 1 : -1);
  std::vector<float> capped = scores;
  ops().cap_scores(full_panel(), {capped.data(), {0, kSampleKeys}}, 1, nullptr);
  for (int at = 0; at < kSamples; ++at) ASSERT_NEAR(capped[at] / std::tanh(double{scores[at]}), 1, 4e-7) << scores[at];
}

TEST(CpuInstructionSets, AreTheWidestUnlessLimited) {
  const cpu::TileOps* widest = cpu::supported_tile_ops().back();
  for (const char* limit : {static_cast<const char*>(nullptr), "", "avx512"}) {
    EXPECT_EQ(&cpu::widest_tile_ops(limit), widest);
  }
  for (const cpu::TileOps* ops : cpu::supported_tile_ops()) EXPECT_EQ(&cpu::widest_tile_ops(ops->name), ops);
  EXPECT_THROW(cpu::widest_tile_ops("avx3"), Failure);
}

}  // namespace
}  // namespace onchip::cpu_test
