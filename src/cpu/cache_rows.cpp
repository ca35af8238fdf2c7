#include "cpu/cache_rows.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "common/e4m3.h"
#include "common/int8_cache.h"
#include "common/quantize_recipe.h"

namespace onchip::cpu {
namespace {

float scale_for(std::span<const float> values) {
  float most = 0;
  for (const float value : values) most = max(most, std::abs(value));
  // A subnormal scale would be flushed to 0.
  return most > 0 ? max(most / recipe::kLargestE4M3, std::numeric_limits<float>::min()) : 1;
}

float int8_scale_for(std::span<const float> values) {
  u32 largest = 0;
  for (const float value : values) largest = max(largest, int8_cache::magnitude_bits(value));
  return int8_cache::scale_for(largest);
}

void apply_signs_and_gain(float* row, int dim) {
  static constexpr auto kSigns = [] {
    std::array<float, int8_cache::kMostChannels> signs{};
    for (int channel = 0; channel < std::ssize(signs); ++channel) signs[channel] = recipe::flips_sign(channel) ? -1 : 1;
    return signs;
  }();
  const float gain = recipe::rotation_gain(dim);
  for (int channel = 0; channel < dim; ++channel) row[channel] *= kSigns[channel] * gain;
}

// Each round joins neighbours and rotates the bits of their index by one, so that all rounds are the same SIMD loop.
void apply_hadamard(float* row, int dim) {
  const int width = recipe::rotation_width(dim), half = width / 2;
  std::array<float, int8_cache::kMostChannels> spare;
  for (float* run = row; run < row + dim; run += width) {
    float *from = run, *to = spare.data();
    for (int span = 1; span < width; span *= 2, std::swap(from, to)) {
      for (int pair = 0; pair < half; ++pair) {
        const float even = from[2 * pair], odd = from[2 * pair + 1];
        to[pair] = even + odd;
        to[half + pair] = even - odd;
      }
    }
    if (from != run) std::copy_n(from, width, run);
  }
}

void add_offset(const CacheRows& rows, int head, float sign, float* row) {
  const float* offset = &float_at(rows.key_offset, {0, 0, head});
  for (int channel = 0; channel < rows.dim; ++channel)
    row[channel] += sign * offset[channel * rows.key_offset.dim_stride];
}

float& token_scale(const CacheRows& rows, int sequence, RowIndex index) {
  return float_at(rows.scale, rows.dynamic ? index : RowIndex{sequence, 0, index.head});
}

float block_scale(const View& scales, int64_t offset) {
  return scales.dtype == ONCHIP_FLOAT32 ? scales.as<float>()[offset] : e8m0_to_float(scales.as<u8>()[offset]);
}

// Calls visit(values, offset of their scale).
template <typename Visit>
void for_each_block(const CacheRows& rows, RowIndex index, float* row, Visit visit) {
  const auto& [scales, channels] = rows.blocks;
  for (int block = 0; block * channels < rows.dim; ++block) {
    const std::span values(row + block * channels, min(channels, rows.dim - block * channels));
    visit(values, offset_of(scales, index) + block * scales.dim_stride);
  }
}

}  // namespace

void CacheRows::load(const TileOps& ops, int sequence, RowIndex first, int count, Matrix to) const {
  TensorRows rows = rows_at(cache, first);
  if (scale.present()) rows.scales = &token_scale(*this, sequence, first);
  rows.scale_stride = scale.token_stride;
  ops.load(rows, count, dim, to);
  for (int token = 0; token < count; ++token) {
    const RowIndex index = {first.batch, first.token + token, first.head};
    if (rotated) {
      apply_hadamard(to.row(token), dim);
      apply_signs_and_gain(to.row(token), dim);
    }
    if (key_offset.present()) add_offset(*this, index.head, 1, to.row(token));
    if (blocks.channels > 0) {
      for_each_block(*this, index, to.row(token), [&](std::span<float> values, int64_t offset) {
        const float factor = block_scale(blocks.scales, offset);
        for (float& value : values) value *= factor;
      });
    }
    if (rope_dim == 0) continue;
    // A load writes whole vectors, which from the middle of a row could pass its end.
    RowValues last;
    ops.load(rows_at(rope, index), 1, rope_dim, {last.data(), 0});
    float* end = std::copy_n(last.data(), rope_dim, to.row(token) + dim);
    std::fill(end, to.row(token) + round_up(dim + rope_dim, ops.lanes), 0.0F);
  }
}

void CacheRows::store(const TileOps& ops, int sequence, RowIndex index, float* row) const {
  const auto divide = [](std::span<float> values, float by) {
    for (float& value : values) value /= by;
  };
  if (key_offset.present()) add_offset(*this, index.head, -1, row);
  if (rotated) {
    apply_signs_and_gain(row, dim);
    apply_hadamard(row, dim);
  }
  if (scale.present()) {
    const std::span values(row, dim);
    float& kept = token_scale(*this, sequence, index);
    if (dynamic) kept = cache.dtype == kInt8 ? int8_scale_for(values) : scale_for(values);
    divide(values, kept);
  }
  if (blocks.channels > 0) {
    for_each_block(*this, index, row, [&](std::span<float> values, int64_t offset) {
      if (blocks.scales.dtype == ONCHIP_FLOAT32) {
        blocks.scales.as<float>()[offset] = scale_for(values);
      } else {
        blocks.scales.as<u8>()[offset] = float_to_e8m0(scale_for(values));
      }
      divide(values, block_scale(blocks.scales, offset));
    });
  }
  ops.store(row, 1, dim, rows_at(cache, index), false);
  if (rope_dim > 0) ops.store(row + dim, 1, rope_dim, rows_at(rope, index), false);
}

}  // namespace onchip::cpu
