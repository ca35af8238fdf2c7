// Quantises a tile of V and transposes it, in two passes over shared memory: the first finds the keys' exponents.
#pragma once

#include "portable/quantize/long_keys.cuh"
#include "ptx/convert.cuh"
#include "ptx/halves.cuh"
#include "ptx/shared.cuh"

namespace onchip {

class ValueQuantizer {
 public:
  ONCHIP_INLINE ValueQuantizer(QuantizeShared& shared, const QuantizeParams& params, const QuantizeTile& tile)
      : params_(params), tile_(tile), rows_{shared} {}

  ONCHIP_INLINE void run() {
    rows_.start_loading(params_.v, params_.v_dim, tile_);
    if constexpr (kConfig.for_mma_sync) return write_rows();
    if constexpr (kConfig.fits_values) {
      ptx::wait_for_previous_kernel();
      phases_.load(params_.key_blocks[tile_.block(params_.layout)]);
    }
    const int first_form = !params_.layout.plain_values;
#pragma unroll 1
    for (int centred = first_form; centred <= params_.layout.centred_values; ++centred) {
      if (centred) load_centres();
      if (centred == first_form) rows_.finish_loading();
      write_form(centred);
    }
  }

 private:
  static constexpr int kWidth = kConfig.v_width();
  static constexpr int kSteps = kWidth / 32;
  static constexpr QuantizedLayout kBlockLayout{.v_columns = kVColumns, .for_mma_sync = kConfig.for_mma_sync};

  // A lane has one channel of every 32, and answers for one of its warp's keys.
  static ONCHIP_INLINE int channel_of(int step) { return 32 * step + ptx::lane() % 4 * 8 + ptx::lane() / 4; }

  // The warp also keeps them in the spare bytes of its rows, eight to a row.
  ONCHIP_INLINE void load_centres() {
    ptx::wait_for_previous_kernel();
    const float* centre = params_.v_centres + (i64{tile_.sequence} * params_.layout.kv_heads + tile_.head) * kVColumns;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      centres_[step] = tile_.sequence >= 0 && channel_of(step) < kVColumns ? centre[channel_of(step)] : 0;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int channel = channel_of(step);
      rows_.at<u16>(rows_.first + channel / 8, kWidth + channel % 8) = ptx::pack<kDtype>(centres_[step], 0);
    }
  }

  ONCHIP_INLINE void write_form(bool centred) {
    clear_keys(threadIdx.x < tile_.missing || spoilt_);
    float magnitude = centred ? own_magnitude<true>() : own_magnitude<false>();
    // The difference of two finite float16 numbers may overflow their type.
    if (kDtype == kFloat16 && magnitude > 0x1p17F && own_magnitude<false>() < 0x1p17F) magnitude = 0x1p17F;
    spoilt_ |= !(magnitude <= recipe::kLargestValue);
    clear_keys(spoilt_);

    // In steps above the least exponent. A spoilt key counts as one too far from any other.
    const u32 own = spoilt_ || magnitude == 0 ? 0 : recipe::value_exponent(magnitude) - kLeastValueExponent;
    const Extremes all = rows_.shared.extremes_in_cta(spoilt_          ? Extremes{~0U, kSpoilt}
                                                      : magnitude == 0 ? Extremes{}
                                                                       : Extremes{own, own},
                                                      centred);
    const u32 least = all.least == ~0U ? 0 : all.least;
    const bool uneven = recipe::values_are_uneven(least, all.most);
    const u32 base = uneven ? least : all.most;
    const int exponent = static_cast<int>(max(own, base)) + kLeastValueExponent;

    ValueBlock& block = notes(centred);
    if (threadIdx.x == 0) block.exponent = static_cast<int>(base) + kLeastValueExponent, block.uneven = uneven;
    if (uneven)
      block.lifts[place_in_block(threadIdx.x)] = ptx::pack<kBFloat16>(spoilt_ ? kNaN : max(own, base) - base, 0);
    float gain = recipe::power_of_two(-exponent);
    if (kConfig.fits_values && !uneven) {
      const float phase = recipe::value_phase(phases_.best(rows_, gain, centred));
      if (threadIdx.x == 0) block.exponent = exponent + phase;
      gain *= ptx::exp2(-phase);
    }
    write_numbers(numbers(centred), gain);
  }

  // As BF16, and not transposed.
  ONCHIP_INLINE void write_rows() {
    rows_.finish_loading();
    spoilt_ = !recipe::is_finite(own_magnitude<false>());
    clear_keys(spoilt_);
    notes(false).lifts[place_in_block(threadIdx.x)] = ptx::pack<kBFloat16>(spoilt_ ? kNaN : 0, 0);
    const bool uneven = __syncthreads_or(spoilt_);
    if (threadIdx.x == 0) notes(false).exponent = 0, notes(false).uneven = uneven;
#pragma unroll 4
    for (u32 piece = threadIdx.x; piece < kQuantizedBlockKeys * kVColumns / 8; piece += kQuantizedBlockKeys) {
      uint4 x = rows_.at<uint4>(piece / (kVColumns / 8), piece % (kVColumns / 8) * 8);
      const auto converted = [](u32 pair) {
        return ptx::pack<kBFloat16>(ptx::unpack<kDtype>(pair).x, ptx::unpack<kDtype>(pair).y);
      };
      if constexpr (kDtype != kBFloat16) x = {converted(x.x), converted(x.y), converted(x.z), converted(x.w)};
      reinterpret_cast<uint4*>(numbers(false))[piece] = x;
    }
  }

  ONCHIP_INLINE ValueBlock& notes(bool centred) const {
    return reinterpret_cast<ValueBlock*>(params_.values +
                                         params_.layout.value_blocks_at(centred))[tile_.block(params_.layout)];
  }

  ONCHIP_INLINE u8* numbers(bool centred) const {
    return params_.values + params_.layout.values_at(centred) +
           tile_.block(params_.layout) * kBlockLayout.v_block_bytes();
  }

  // Fills the keys of the lanes that ask for it with the centre, so that they come out as zeros.
  ONCHIP_INLINE void clear_keys(bool own) const {
#pragma unroll 1
    for (u32 keys = __ballot_sync(ptx::kAllLanes, own); keys != 0; keys &= keys - 1) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        rows_.at<u16>(rows_.first + __ffs(keys) - 1, channel_of(step)) = ptx::pack<kDtype>(centres_[step], 0);
      }
    }
    __syncwarp();
  }

  // Of this lane's key, and NaN if that holds one. Magnitudes order as their bits do, with NaN last.
  template <bool kCentred>
  ONCHIP_INLINE float own_magnitude() const {
    u32 most = 0;
#pragma unroll 8
    for (int channel = 0; channel < kWidth; channel += 8) {
      const uint4 x = rows_.at<uint4>(threadIdx.x, channel);
      const uint4 centre = kCentred ? rows_.centres_from(channel) : uint4{};
      const auto size = [](u32 a, u32 b) { return (kCentred ? ptx::subtract_halves<kDtype>(a, b) : a) & 0x7fff7fff; };
      most = __vimax3_u16x2(most, size(x.x, centre.x), size(x.y, centre.y));
      most = __vimax3_u16x2(most, size(x.z, centre.z), size(x.w, centre.w));
    }
    return ptx::unpack<kDtype>(max(most & 0xffff, most >> 16)).x;
  }

  ONCHIP_INLINE void write_numbers(u8* block, float own_gain) const {
#pragma unroll 1
    for (int first = 0; first < kWarpRows; first += 16) {
      float gains[16];
      for (int key = 0; key < 16; ++key) gains[key] = __shfl_sync(ptx::kAllLanes, own_gain, first + key);
      for_each_column(first, [&](int channel, const float(&x)[16]) {
        float y[16];
        for (int key = 0; key < 16; ++key) y[kBlockLayout.in_v_block(key, 0)] = x[key] * gains[key];
        const auto word = [&](int i) { return ptx::pack_e4m3(y[i], y[i + 1], y[i + 2], y[i + 3]); };
        if (channel >= kVColumns) return;
        u8* const to = block + kBlockLayout.in_v_block(rows_.first + first, channel);
        *reinterpret_cast<uint4*>(to) = {word(0), word(4), word(8), word(12)};
      });
    }
  }

  // Visits 16 of the warp's keys in one channel, less its centre. The rows of a matrix are two keys at each of four
  // octets, so transposing it gives every lane a channel of its own; the keys lie four apart to fall on different
  // banks.
  template <typename Visit>
  ONCHIP_INLINE void for_each_column(int first, Visit visit) const {
    const int lane = ptx::lane();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float x[16];
#pragma unroll
      for (int key = 0; key < 16; key += 8) {
        u32 pairs[4];
        ptx::load_matrices_transposed(
            pairs, rows_.address(rows_.first + first + key + lane / 8 + lane % 2 * 4, 32 * step + lane % 8 / 2 * 8));
        for (int i = 0; i < 4; ++i) {
          const float2 pair = ptx::unpack<kDtype>(pairs[i]);
          x[key + i] = pair.x - centres_[step];
          x[key + i + 4] = pair.y - centres_[step];
        }
      }
      visit(channel_of(step), x);
    }
  }

  static constexpr u32 kSpoilt = 1000;

  const QuantizeParams& params_;
  const QuantizeTile tile_;
  WarpRows<kWidth> rows_;
  PhaseFinder<kWidth> phases_;
  float centres_[kSteps] = {};
  bool spoilt_ = false;  // this lane's key holds a value that cannot be stored
};

}  // namespace onchip
