#include "cpu/long_keys.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "common/quantize_recipe.h"
#include "cpu/quantized.hpp"

namespace onchip::cpu {
namespace {

// 0 unless it is finite.
float length_of(const float* row, int dim) {
  const double squares = std::inner_product(row, row + dim, row, 0.0, std::plus<>(), std::multiplies<double>());
  const auto length = static_cast<float>(std::sqrt(squares));
  return std::isfinite(length) ? length : 0;
}

}  // namespace

void find_long_keys(const BlockRows& keys, bool begins_sequence, std::span<LongKey> found) {
  std::array<float, kQuantizedBlockKeys> lengths = {};
  for (int key = keys.missing; key < kQuantizedBlockKeys; ++key) lengths[key] = length_of(keys.of_key(key), keys.dim);
  for (int group = 0; group < kKeyGroups; ++group) {
    const auto own = std::span(lengths).subspan(group * kKeysInGroup, kKeysInGroup);
    const auto longest = std::ranges::max_element(own);
    found[group] = {static_cast<u8>(longest - own.begin()),
                    recipe::weight_of_long_key(*longest, std::accumulate(own.begin(), own.end(), 0.0F))};
  }
  if (begins_sequence) found[keys.missing / kKeysInGroup] = recipe::first_key_of_sequence(keys.missing);
}

int best_value_phase(const BlockRows& values, std::span<const LongKey> long_keys, float gain, const TileOps& ops) {
  std::array<double, recipe::kValuePhases> costs = {};
  for (int group = 0; group < kKeyGroups; ++group) {
    const auto [key, weight] = long_keys[group];
    for (int phase = 0; phase < recipe::kValuePhases && weight != 0; ++phase) {
      const float* const row = values.of_key(group * kKeysInGroup + key);
      costs[phase] +=
          weight * rounding_error(row, values.dim, gain * std::exp2(-recipe::value_phase(phase)), kE4M3, ops);
    }
  }
  return static_cast<int>(std::ranges::min_element(costs) - costs.begin());
}

}  // namespace onchip::cpu
