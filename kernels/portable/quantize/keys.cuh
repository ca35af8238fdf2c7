// Quantises a tile of K in two passes. The first rotates and centres 8 rows at a time, finds their peaks, and leaves
// them in shared memory as float16. The second rounds them, once the block knows its scale.
#pragma once

#include "portable/quantize/key_centres.cuh"
#include "portable/quantize/long_keys.cuh"

namespace onchip {

class KeyQuantizer {
 public:
  ONCHIP_INLINE KeyQuantizer(QuantizeShared& shared, const QuantizeParams& params, const QuantizeTile& tile)
      : params_(params), tile_(tile), rows_{shared} {}

  ONCHIP_INLINE void run() const {
    if (tile_.empty()) {
      if (threadIdx.x == 0) key_block() = {.centre_scales = {1, 1, 1, 1}, .scale = 1};
      return;
    }
    rows_.start_loading(params_.k, params_.head_dim, tile_);
    rows_.finish_loading();
    const bool mixed = KeyCentres(rows_, tile_.missing).find(stored_row(kQuantizedBlockKeys), key_block());

    Extremes peaks;
    LongKeyFinder long_keys;
    const int first = max(rows_.first, tile_.missing / 8 * 8);
#pragma unroll 1
    for (int row = first; row < rows_.end(); row += 8) peaks.add(prepare(row + row_of_quad(), long_keys));
    if constexpr (kConfig.fits_values) {
      const LongKey found = long_keys.of_warp(tile_);
      if (ptx::lane() == 0) key_block().long_keys[threadIdx.x / 32] = found;
    }
    peaks = rows_.shared.extremes_in_cta(peaks);
    const bool uneven =
        kConfig.for_mma_sync || mixed || recipe::keys_are_uneven(kType, {min(peaks.least, peaks.most)}, {peaks.most});
    const float gain = uneven ? 0 : gain_of_block(peaks.most);
    if (!uneven) key_block().own[threadIdx.x] = KeyScale::of(kMeanKey, kMeanKey);
    float2 sums = {};
#pragma unroll 1
    for (int row = first; row < rows_.end(); row += 8) {
      const float2 of_row = round(row + row_of_quad(), gain);
      sums = {sums.x + of_row.x, sums.y + of_row.y};
    }
    if constexpr (kType == kE4M3) sums = rows_.shared.sums_in_cta(sums);
    if (threadIdx.x != 0) return;
    key_block().scale = uneven ? 0 : recipe::fitted_scale(gain, sums.x, sums.y);
    key_block().mixed = mixed;
  }

 private:
  static constexpr int kType = kConfig.type;
  static constexpr u32 kRowBits = 127;
  static constexpr u32 kSpoilt = 0x7f800000;  // as a Peak, too far from any other

  ONCHIP_INLINE KeyBlock& key_block() const { return params_.key_blocks[tile_.block(params_.layout)]; }
  ONCHIP_INLINE KeyScale chosen_by(int row) const { return {rows_.shared.chosen[row]}; }

  ONCHIP_INLINE u8* stored_row(int row) const {
    return params_.keys + (tile_.block(params_.layout) * kQuantizedBlockRows + row) * kDepth;
  }

  // Leaves the row's Peak in its spare bytes, and returns its bits. Those of the most end in the row's number.
  ONCHIP_INLINE Extremes prepare(int row, LongKeyFinder& long_keys) const {
    HeldRow<kDepth> held;
    held.read(&rows_.at<u16>(row, 0));
    RotatedRow<kDtype, kDepth> rotated(held);
    const float* const own = rows_.shared.stored_centres[chosen_by(row).centre()];
#pragma unroll
    for (int i = 0; i < kDepth / 4; i += 4) {
      const float4 centre = *reinterpret_cast<const float4*>(own + octet_of(i / 8, ptx::lane()) + i % 8);
      const float four[] = {centre.x, centre.y, centre.z, centre.w};
      float* const x = rotated.x[i / 8] + i % 8;
      for (int j = 0; j < 4; ++j) x[j] = fmaf(x[j], recipe::rotation_gain(kDepth), -four[j]);
    }
    const float magnitude = rotated.hold(held, 1);
    held.write(&rows_.at<u16>(row, 0));
    if constexpr (kConfig.fits_values) long_keys.add(held, magnitude, row, row >= tile_.missing);
    const bool is_finite = recipe::is_finite(magnitude);
    const recipe::Peak peak = recipe::Peak::of(magnitude, 0);
    if (ptx::lane() % 4 == 0) rows_.at<u32>(row, kDepth) = is_finite ? peak.bits : kType == kInt8 ? kSpoilt : 0;
    if (row < tile_.missing || magnitude == 0) return {};
    return is_finite        ? Extremes{peak.bits, (peak.bits & ~kRowBits) | row}
           : kType == kInt8 ? Extremes{0, kSpoilt}
                            : Extremes{};
  }

  ONCHIP_INLINE float gain_of_block(u32 peak_and_row) const {
    HeldRow<kDepth> held;
    held.read(&rows_.at<u16>(peak_and_row & kRowBits, 0));
    return recipe::Peak::of(__uint_as_float(peak_and_row | kRowBits), kType == kE4M3 ? held.best_phase_of_warp() : 0)
        .gain(kType);
  }

  // A `block_gain` of 0 gives the row a scale of its own. Returns the lane's share of the block's drift and squares.
  ONCHIP_INLINE float2 round(int row, float block_gain) const {
    recipe::Peak peak = rows_.at<recipe::Peak>(row, kDepth);
    HeldRow<kDepth> held;
    held.read(&rows_.at<u16>(row, 0));
    if (kType == kE4M3 && block_gain == 0) peak.bits |= held.best_phase();
    const float factor = (block_gain == 0 ? peak.top(kType) : block_gain * peak.magnitude()) * (1 / held.kMagnitude);
    RoundedRow<kType, kDepth> rounded;
    rounded.round(held, factor);
    float2 sums = {};
    if constexpr (kType == kE4M3) {
      const float2 others = rounded.drift(held, factor, [](int channel) { return !recipe::compensates(channel); });
      const auto compensating = [&] { return rounded.drift(held, factor, recipe::compensates); };
      const float2 of_row = quad_sums({others.x, compensating().y});
      rounded.round(held, factor, factor * recipe::compensation(of_row.x, of_row.y));
      sums = {others.x + compensating().x, others.y + compensating().y};
    }
    if (block_gain == 0) {
      const float2 of_row = kType == kE4M3 ? quad_sums(sums) : sums;
      const float scale = peak.bits == kSpoilt ? kNaN : recipe::fitted_scale(peak.gain(kType), of_row.x, of_row.y);
      if (ptx::lane() % 4 == 0) key_block().own[place_in_block(row)] = chosen_by(row).with(scale);
    }
    if (row < tile_.missing) return {};
    rounded.store(stored_row(row));
    return recipe::is_finite(sums.x) ? sums : float2{};
  }

  const QuantizeParams& params_;
  const QuantizeTile tile_;
  const WarpRows<kDepth> rows_;
};

}  // namespace onchip
