#include "cpu/centres.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace onchip::cpu {

void find_value_centres(const Attention& inputs, const TileOps& ops, const Work& head, float* centres) {
  const int dim = inputs.v_head_dim;
  const recipe::Samples samples = {head.keys.size()};
  std::array<std::array<float, recipe::kSampleGroups>, ONCHIP_MAX_FP8_HEAD_DIM> means;
  for (int group = 0; group < recipe::kSampleGroups; ++group) {
    std::array<double, ONCHIP_MAX_FP8_HEAD_DIM> sums = {};
    std::array<int, ONCHIP_MAX_FP8_HEAD_DIM> counts = {};
    for (int sample = 0; sample < samples.per_group(); ++sample) {
      RowValues row;
      ops.load(rows_at(inputs.v, head.key_index(samples.key(group, sample))), 1, dim, {row.data(), 0});
      for (int at = 0; at < dim; ++at) {
        if (!std::isfinite(row[at])) continue;
        sums[at] += row[at];
        ++counts[at];
      }
    }
    for (int at = 0; at < dim; ++at) means[at][group] = static_cast<float>(sums[at] / max(counts[at], 1));
  }
  for (int at = 0; at < dim; ++at) centres[at] = recipe::centre_of(means[at].data());
}

KeyCentres::KeyCentres(Matrix keys, int count, int dim) : dim_(dim) {
  const int missing = kQuantizedBlockKeys - count;
  std::array<const float*, recipe::kKeySamples> samples;
  for (int sample = 0; sample < recipe::kKeySamples; ++sample) {
    const float* key = keys.row(recipe::sampled_key(sample, missing) - missing);
    const bool wild = !std::isfinite(distances(key).to[kNoCentre]);
    mixed_ = mixed_ || wild;
    samples[sample] = wild ? kZeroRow.data() : key;
    for (int at = 0; at < dim; ++at) centres_[kMeanKey][at] += samples[sample][at] / recipe::kKeySamples;
  }
  std::copy_n(samples.front(), dim, centres_[kFirstKey].data());
  std::copy_n(samples.back(), dim, centres_[kLastKey].data());

  std::array<recipe::Distances, recipe::kKeySamples> all;
  float nearest = INFINITY;
  float to_origin = 0;
  float to_mean = 0;
  for (int sample = 0; sample < recipe::kKeySamples; ++sample) {
    all[sample] = distances(samples[sample]);
    nearest = min(nearest, all[sample].to[kMeanKey]);
    to_origin += all[sample].to[kNoCentre];
    to_mean += all[sample].to[kMeanKey];
  }
  for (int sample = 0; sample < recipe::kKeySamples; ++sample) mixed_ = mixed_ || all[sample].is_apart(sample, nearest);
  for (int key = 0; key < count; ++key) {
    const float* const row = keys.row(key);
    mixed_ = mixed_ || recipe::mean_is_too_long(std::inner_product(row, row + dim, row, 0.0F), to_origin, to_mean);
  }
  if (!mixed_ && !recipe::mean_stands_out(to_origin, to_mean)) centres_[kMeanKey] = {};
}

recipe::Distances KeyCentres::distances(const float* key) const {
  recipe::Distances squares = {};
  for (int at = 0; at < dim_; ++at) {
    for (int centre = 0; centre < kCentres; ++centre) {
      const float step = key[at] - centres_[centre][at];
      squares.to[centre] += step * step;
    }
  }
  return squares;
}

}  // namespace onchip::cpu
