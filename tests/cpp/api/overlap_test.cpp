// The overlap search against brute force, on seeded random layouts.
#include "api/overlap.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "core/problem.hpp"

namespace onchip::api {
namespace {

struct Layout {
  onchip_tensor tensor{};
  std::vector<uintptr_t> bytes;  // sorted; a byte appears once for each element that holds it

  [[nodiscard]] Extent extent() const { return {bytes.front(), bytes.back()}; }
};

Layout random_layout(std::mt19937& generator) {
  const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(generator); };
  Layout layout;
  onchip_tensor& tensor = layout.tensor;
  tensor.dtype = draw(0, 1) == 0 ? ONCHIP_FLOAT16 : ONCHIP_FLOAT32;
  tensor.rank = draw(1, ONCHIP_MAX_RANK);
  const int size = element_bytes(tensor.dtype);
  const uintptr_t address = 4096 + size * draw(0, 30);
  for (int byte = 0; byte < size; ++byte) layout.bytes.push_back(address + byte);
  for (int side = 0; side < tensor.rank; ++side) {
    tensor.shape[side] = draw(1, 3);
    tensor.strides[side] = draw(-15, 15);
    const size_t inner = layout.bytes.size();
    for (size_t i = 0; i < inner * (tensor.shape[side] - 1); ++i) {
      layout.bytes.push_back(layout.bytes[i] + tensor.strides[side] * size);
    }
  }
  std::sort(layout.bytes.begin(), layout.bytes.end());
  return layout;
}

constexpr int kTrials = 20'000;

TEST(Overlap, WithinOneTensorMatchesBruteForce) {
  std::mt19937 generator(1);
  int overlapping = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Layout layout = random_layout(generator);
    const bool expected = std::adjacent_find(layout.bytes.begin(), layout.bytes.end()) != layout.bytes.end();
    ASSERT_EQ(overlaps_itself(layout.tensor), expected) << "trial " << trial;
    overlapping += expected ? 1 : 0;
  }
  EXPECT_GT(std::min(overlapping, kTrials - overlapping), kTrials / 10);
}

TEST(Overlap, BetweenTwoTensorsMatchesBruteForce) {
  std::mt19937 generator(2);
  int overlapping = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Layout a = random_layout(generator);
    const Layout b = random_layout(generator);
    const bool expected = std::any_of(a.bytes.begin(), a.bytes.end(), [&](uintptr_t byte) {
      return std::binary_search(b.bytes.begin(), b.bytes.end(), byte);
    });
    ASSERT_EQ(overlap(a.tensor, a.extent(), b.tensor, b.extent()), expected) << "trial " << trial;
    overlapping += expected ? 1 : 0;
  }
  EXPECT_GT(std::min(overlapping, kTrials - overlapping), kTrials / 10);
}

}  // namespace
}  // namespace onchip::api
