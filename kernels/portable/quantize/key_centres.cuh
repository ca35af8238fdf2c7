// Finds the centres of a block of K that lies in shared memory, and which of them each key takes.
#pragma once

#include "common/rounding.cuh"
#include "portable/quantize/tile.cuh"

namespace onchip {

using KeyRow = PackedRow<kDepth>;

// Which of 8 rows a quad takes. Rows that are 4 apart fall on different banks.
ONCHIP_INLINE int row_of_quad() { return ptx::lane() / 4 % 2 * 4 + ptx::lane() / 8; }

// The whole CTA calls each of these.
class KeyCentres {
 public:
  ONCHIP_INLINE KeyCentres(WarpRows<kDepth> rows, int missing) : rows_(rows), shared_(rows.shared), missing_(missing) {}

  // Returns whether the block is mixed. It writes the centres to their rows of the block, and their scales.
  ONCHIP_INLINE bool find(u8* centre_rows, KeyBlock& block) {
    const int warp = rows_.first / kWarpRows, lane = ptx::lane(), judged = lane % recipe::kKeySamples;
    for (int at = threadIdx.x; at < kDepth; at += kQuantizedBlockKeys) shared_.zeros[at] = 0;
#pragma unroll 1
    for (int key = rows_.first + row_of_quad(); key < rows_.end(); key += 8)
      to_origin(key) = distance(row(key), nullptr);
    __syncthreads();
    const float length = to_origin(recipe::sampled_key(judged, missing_));
    sample_ = recipe::is_finite(length) ? row(recipe::sampled_key(judged, missing_)) : shared_.zeros;
    find_mean(warp);
    __syncthreads();
    const u16* const own_centre = centre(warp);
#pragma unroll 1
    for (int sample = lane / 4; sample < recipe::kKeySamples; sample += 8)
      shared_.distances[sample].to[warp] = distance(sample_row(sample), own_centre);
    __syncthreads();

    recipe::Distances own = shared_.distances[judged];
    own.to[kNoCentre] = length;
    const float nearest = __uint_as_float(__reduce_min_sync(ptx::kAllLanes, __float_as_uint(own.to[kMeanKey])));
    const float lengths = sum_over_samples(length), spread = sum_over_samples(own.to[kMeanKey]);
    float shortest = length;
    for (int key = lane; key < kQuantizedBlockKeys; key += 32)
      shortest = fminf(shortest, to_origin(max(key, missing_)));
    const bool mixed = __any_sync(ptx::kAllLanes, !recipe::is_finite(length) | own.is_apart(judged, nearest) |
                                                      recipe::mean_is_too_long(shortest, lengths, spread));
    const u16* const common = recipe::mean_stands_out(lengths, spread) ? shared_.mean : shared_.zeros;
#pragma unroll 1
    for (int number = warp; number < (mixed ? kCentres : 1); number += kConfig.kWarps)
      write_centres({number, mixed ? number + 1 : kCentres}, mixed ? centre(number) : common, centre_rows, block);
    mixed ? choose_centres() : void(shared_.chosen[threadIdx.x] = KeyScale::of(kMeanKey, kMeanKey).bits);
    __syncthreads();
    return mixed;
  }

 private:
  static_assert(QuantizeConfig::kWarps == kNoCentre, "each warp measures against one centre");

  static ONCHIP_INLINE float sum_over_samples(float x) {
    for (int mask = 1; mask < recipe::kKeySamples; mask *= 2) x += __shfl_xor_sync(ptx::kAllLanes, x, mask);
    return x;
  }

  ONCHIP_INLINE const u16* row(int key) const { return &rows_.at<u16>(key, 0); }

  ONCHIP_INLINE const u16* sample_row(int sample) const {
    return row(0) + __shfl_sync(ptx::kAllLanes, static_cast<int>(sample_ - row(0)), sample);
  }

  ONCHIP_INLINE const u16* centre(int number) const {
    const u16* const key = sample_row(number == kFirstKey ? 0 : recipe::kKeySamples - 1);
    return number == kMeanKey ? shared_.mean : number == kNoCentre ? shared_.zeros : key;
  }

  // Kept in the spare bytes of the key's row.
  ONCHIP_INLINE float& to_origin(int key) const { return rows_.at<float>(key, kDepth); }

  // Squared, for the quad's key. The tensor cores multiply the warp's differences by their own transpose, and this is
  // the diagonal. A null `other` is the origin.
  static ONCHIP_INLINE float distance(const u16* key, const u16* other) {
    KeyRow x, y;
    x.read(key);
    if (other != nullptr) y.read(other);
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < kDepth / 8; i += 2) {
      u32* const two = x.pairs[i / 4] + i % 4;
      for (int j = 0; j < 2 && other != nullptr; ++j)
        two[j] = ptx::subtract_halves<kDtype>(two[j], y.pairs[i / 4][i % 4 + j]);
      const u32 left[] = {two[0], 0, two[1], 0};
      ptx::warp_multiply_add<kDtype>(sums[i / 2 % 2], left, two[0], two[1]);
    }
    const int quad = ptx::lane() / 4;
    return __shfl_sync(ptx::kAllLanes, quad % 2 == 0 ? sums[0][0] + sums[1][0] : sums[0][1] + sums[1][1], quad / 2, 4);
  }

  // On the tensor cores, 16 channels at a time. The mean is rounded to K's type, as the keys are.
  ONCHIP_INLINE void find_mean(int warp) const {
    const int lane = ptx::lane();
    const u32 share = ptx::pack<kDtype>(1.0F / recipe::kKeySamples, 1.0F / recipe::kKeySamples);
    const u32 left[] = {share, 0, share, 0};
#pragma unroll 1
    for (int channel = 16 * warp; channel < kDepth; channel += 16 * kConfig.kWarps) {
      u32 samples[4];
      ptx::load_matrices_transposed(samples, ptx::shared_address(sample_ + channel + lane / 16 * 8));
      for (int half = 0; half < 2; ++half) {
        float sums[4] = {};
        ptx::warp_multiply_add<kDtype>(sums, left, samples[2 * half], samples[2 * half + 1]);
        if (lane < 4)
          reinterpret_cast<u32*>(shared_.mean + channel + 8 * half)[lane] = ptx::pack<kDtype>(sums[0], sums[1]);
      }
    }
  }

  ONCHIP_INLINE void choose_centres() const {
#pragma unroll 1
    for (int key = rows_.first + row_of_quad(); key < rows_.end(); key += 8) {
      float found = to_origin(key);  // in each lane, the distance to the centre of its number
#pragma unroll 1
      for (int number = 0; number < kNoCentre; ++number) {
        const float to_centre = distance(row(key), centre(number));
        found = ptx::lane() % 4 == number ? to_centre : found;
      }
      recipe::Distances all;
      for (int number = 0; number < kCentres; ++number) all.to[number] = __shfl_sync(ptx::kAllLanes, found, number, 4);
      if (ptx::lane() % 4 == 0) shared_.chosen[key] = all.choose(key <= missing_, key == kQuantizedBlockKeys - 1).bits;
    }
  }

  // Gives the byte, and what it stands for.
  static ONCHIP_INLINE float round_one(float x, u8& byte) {
    byte = kConfig.type == kInt8 ? ptx::pack_int8(x, 0, 0, 0) : ptx::pack_e4m3(x, 0, 0, 0);
    return kConfig.type == kInt8 ? static_cast<signed char>(byte) : ptx::unpack<kFloat16>(ptx::e4m3_to_halves(byte)).x;
  }

  // A warp rotates a vector, and stores it for each of these centres. A lane holds one of every 32 channels.
  ONCHIP_INLINE void write_centres(Range centres, const u16* from, u8* centre_rows, KeyBlock& block) const {
    constexpr int kCount = kDepth / 32;
    constexpr float kGain = recipe::rotation_gain(kDepth), kRest = rest_unit(kConfig.type);
    const int lane = ptx::lane();
    float x[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = ptx::unpack<kDtype>(from[32 * i + lane]).x * (recipe::flips_sign(32 * i + lane) ? -kGain : kGain);
#pragma unroll
      for (int bit = 1; bit < 32; bit *= 2)
        x[i] = fmaf(x[i], lane & bit ? -1.F : 1.F, __shfl_xor_sync(ptx::kAllLanes, x[i], bit));
    }
    join_runs<kDepth>([&](int low, int high) { butterfly(x[low], x[high]); });
    float largest = 0;
    for (const float value : x) largest = fmaxf(largest, fabsf(value));
    largest = __uint_as_float(__reduce_max_sync(ptx::kAllLanes, __float_as_uint(largest)));
    const float gain = recipe::Peak::of(largest, 0).gain(kConfig.type), scale = recipe::quotient(1, gain);
    if (centres.contains(lane)) block.centre_scales[lane] = scale;
    u8 bytes[kCount][2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float first = round_one(x[i] * gain, bytes[i][0]),
                  rest = round_one((x[i] * gain - first) * (1 / kRest), bytes[i][1]);
      shared_.stored_centres[centres.begin][32 * i + lane] = fmaf(rest, kRest, first) * scale;
    }
#pragma unroll 1
    for (int number = centres.begin; number < centres.end; ++number) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i)
        centre_rows[(2 * number + i % 2) * kDepth + i / 2 * 32 + lane] = bytes[i / 2][i % 2];
    }
  }

  const WarpRows<kDepth> rows_;
  QuantizeShared& shared_;
  const int missing_;
  const u16* sample_;  // the row of sample lane % 16, or zeros if that is not finite
};

}  // namespace onchip
