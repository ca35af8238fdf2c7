#include "cpu/cache_rows.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "common/e4m3.h"
#include "common/quantize_recipe.h"

namespace onchip::cpu {
namespace {

float scale_for(std::span<const float> values) {
  float most = 0;
  for (const float value : values) most = max(most, std::abs(value));
  // A subnormal scale would be flushed to 0.
  return most > 0 ? max(most / recipe::kLargestE4M3, std::numeric_limits<float>::min()) : 1;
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
  if (blocks.channels == 0 && rope_dim == 0) return;
  for (int token = 0; token < count; ++token) {
    const RowIndex index = {first.batch, first.token + token, first.head};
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
  if (scale.present()) {
    const std::span values(row, dim);
    float& kept = token_scale(*this, sequence, index);
    if (dynamic) kept = scale_for(values);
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
