// Quantises a tile of V and turns it, in two passes over shared memory: the first finds the block's exponent.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/shared.cuh"
#include "sm90/quantize_tile.cuh"

namespace onchip {

class ValueQuantizer {
 public:
  ONCHIP_INLINE ValueQuantizer(QuantizeShared& shared, const QuantizeParams& params, int number)
      : params_(params), tile_(QuantizeTile::find<false>(params.sequences, params.v, number)), rows_{shared} {}

  ONCHIP_INLINE void run() {
    if (tile_.empty() && tile_.slot != 0) return;
    rows_.start_loading(params_.v, tile_);
    load_centres();
    rows_.finish_loading();
    fill_missing_rows();

    float magnitude = 0;
    for_each_column([&](int, int, const float(&x)[16]) {
      for (const float value : x) {
        if (fabsf(value) <= recipe::kLargestValue) magnitude = fmaxf(magnitude, fabsf(value));
      }
    });
    magnitude = __uint_as_float(rows_.shared.largest_in_block(__float_as_uint(magnitude)));
    const int exponent = tile_.slot == 0 ? 0 : recipe::value_exponent(magnitude);
    const i64 block = tile_.head * params_.layout.slots + tile_.slot;
    if (threadIdx.x == 0) static_cast<float*>(params_.v.scales)[block] = static_cast<float>(exponent);

    u8* const numbers = params_.v.numbers + block * kBlockLayout.v_block_bytes();
    const float gain = recipe::power_of_two(-exponent);
    for_each_column([&](int first_key, int channel, const float(&x)[16]) {
      float y[16];
      for (int key = 0; key < 16; ++key) {
        y[kBlockLayout.in_v_block(key, 0)] = fabsf(x[key]) <= recipe::kLargestValue ? x[key] * gain : kNaN;
      }
      const auto word = [&](int i) { return ptx::pack_e4m3(y[i], y[i + 1], y[i + 2], y[i + 3]); };
      if (channel >= kVColumns) return;
      *reinterpret_cast<uint4*>(numbers + kBlockLayout.in_v_block(first_key, channel)) = {word(0), word(4), word(8),
                                                                                          word(12)};
    });
  }

 private:
  static constexpr int kSteps = kTiling.v_width() / 32;

  // A lane has one channel of every 32.
  static ONCHIP_INLINE int channel_of(int step) { return 32 * step + ptx::lane() % 4 * 8 + ptx::lane() / 4; }

  ONCHIP_INLINE void load_centres() {
    const float* centre = params_.v.centres + (i64{tile_.sequence} * params_.layout.kv_heads + tile_.head) * kVColumns;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      centres_[step] = tile_.sequence >= 0 && channel_of(step) < kVColumns ? centre[channel_of(step)] : 0;
    }
  }

  // With the centre, so that they come out as zeros.
  ONCHIP_INLINE void fill_missing_rows() const {
#pragma unroll 1
    for (int row = rows_.first; row < lesser(rows_.end(), tile_.missing); ++row) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        rows_.at<u16>(row, channel_of(step)) = ptx::pack<kDtype>(centres_[step], 0);
      }
    }
    __syncwarp();
  }

  // Visits 16 keys of one channel, less its centre. The rows of a matrix are two keys at each of four octets, so
  // turning it gives every lane a channel of its own; the keys lie four apart to fall on different banks.
  template <typename Visit>
  ONCHIP_INLINE void for_each_column(Visit visit) const {
    const int lane = ptx::lane();
#pragma unroll 1
    for (int first_key = rows_.first; first_key < rows_.end(); first_key += 16) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        float x[16];
#pragma unroll
        for (int key = 0; key < 16; key += 8) {
          u32 pairs[4];
          ptx::load_matrices_transposed(
              pairs, rows_.address(first_key + key + lane / 8 + lane % 2 * 4, 32 * step + lane % 8 / 2 * 8));
          for (int i = 0; i < 4; ++i) {
            const float2 pair = ptx::unpack<kDtype>(pairs[i]);
            x[key + i] = pair.x - centres_[step];
            x[key + i + 4] = pair.y - centres_[step];
          }
        }
        visit(first_key, channel_of(step), x);
      }
    }
  }

  const QuantizeParams& params_;
  QuantizeTile tile_;
  WarpRows<kTiling.v_width()> rows_;
  float centres_[kSteps];
};

}  // namespace onchip
