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
  ONCHIP_INLINE bool find(u8* centre_rows, KeyBlock& block) const {
    const int warp = rows_.first / kWarpRows, lane = ptx::lane();
#pragma unroll 1
    for (int key = rows_.first + row_of_quad(); key < rows_.end(); key += 8)
      to_origin(key) = distance(&rows_.at<u16>(key, 0), kNoCentre);
    __syncthreads();
    const int judged = lane % recipe::kKeySamples;
    const float length = to_origin(recipe::sampled_key(judged, missing_));
    const u32 wild = __ballot_sync(ptx::kAllLanes, !recipe::is_finite(length));
    gather_centres(wild);
    __syncthreads();
#pragma unroll 1
    for (int sample = lane / 4; sample < recipe::kKeySamples; sample += 8)
      shared_.distances[sample].to[warp] = distance(sample_row(sample), warp);
    __syncthreads();

    recipe::Distances own = shared_.distances[judged];
    own.to[kNoCentre] = length;
    const float nearest = __uint_as_float(__reduce_min_sync(ptx::kAllLanes, __float_as_uint(own.to[kMeanKey])));
    const float lengths = sum_over_samples(length), spread = sum_over_samples(own.to[kMeanKey]);
    float shortest = length;
    for (int key = missing_ + lane; key < kQuantizedBlockKeys; key += 32) shortest = fminf(shortest, to_origin(key));
    const bool mixed = wild != 0 || __any_sync(ptx::kAllLanes, own.is_apart(judged, nearest) |
                                                                   recipe::mean_is_too_long(shortest, lengths, spread));
    if (warp == 0) {
      const int common = recipe::mean_stands_out(lengths, spread) ? kMeanKey : kNoCentre;
      write_centres(centre_rows, block, mixed ? lane / 4 % kCentres : common);
    }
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

  ONCHIP_INLINE const u16* sample_row(int sample) const {
    return &rows_.at<u16>(recipe::sampled_key(sample, missing_), 0);
  }

  // Squared.
  ONCHIP_INLINE float distance(const u16* row, int centre) const {
    KeyRow key, other = {};
    key.read(row);
    if (centre != kNoCentre) other.read(shared_.given_centres[centre]);
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      const float2 a = ptx::unpack<kDtype>(key.pairs[i / 4][i % 4]), b = ptx::unpack<kDtype>(other.pairs[i / 4][i % 4]);
      sums[0] = fmaf(a.x - b.x, a.x - b.x, sums[0]);
      sums[1] = fmaf(a.y - b.y, a.y - b.y, sums[1]);
    }
    return fragment::quad_sum(sums[0] + sums[1]);
  }

  // Kept in the spare bytes of the key's row.
  ONCHIP_INLINE float& to_origin(int key) const { return rows_.at<float>(key, kDepth); }

  // Bit i of `wild` says that sample i counts as zeros. The mean is rounded to K's type, as the keys are.
  ONCHIP_INLINE void gather_centres(u32 wild) const {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < kDepth / 2; pair += kQuantizedBlockKeys) {
      const auto put = [&](int centre, u32 x) { reinterpret_cast<u32*>(shared_.given_centres[centre])[pair] = x; };
      float2 sum = {};
#pragma unroll
      for (int sample = 0; sample < recipe::kKeySamples; ++sample) {
        const u32 x = (wild >> sample & 1) != 0 ? 0 : reinterpret_cast<const u32*>(sample_row(sample))[pair];
        sum = {sum.x + ptx::unpack<kDtype>(x).x, sum.y + ptx::unpack<kDtype>(x).y};
        if (sample == 0) put(kFirstKey, x);
        if (sample == recipe::kKeySamples - 1) put(kLastKey, x);
      }
      put(kMeanKey, ptx::pack<kDtype>(sum.x * (1.0F / recipe::kKeySamples), sum.y * (1.0F / recipe::kKeySamples)));
      put(kNoCentre, 0);
    }
  }

  ONCHIP_INLINE void choose_centres() const {
#pragma unroll 1
    for (int key = rows_.first + row_of_quad(); key < rows_.end(); key += 8) {
      float found = 0;  // in each lane, the distance to the centre of its number
#pragma unroll 1
      for (int centre = 0; centre < kCentres; ++centre) {
        const float to_centre = distance(&rows_.at<u16>(key, 0), centre);
        found = ptx::lane() % 4 == centre ? to_centre : found;
      }
      recipe::Distances all;
      for (int centre = 0; centre < kCentres; ++centre) all.to[centre] = __shfl_sync(ptx::kAllLanes, found, centre, 4);
      if (ptx::lane() % 4 == 0) shared_.chosen[key] = all.choose(key <= missing_, key == kQuantizedBlockKeys - 1).bits;
    }
  }

  // Each of the warp's first quads rotates the given centre `from`, and stores it as the centre of its own number.
  ONCHIP_INLINE void write_centres(u8* centre_rows, KeyBlock& block, int from) const {
    constexpr float kFactor = recipe::largest_of(kConfig.type) / HeldRow<kDepth>::kMagnitude;
    const int centre = ptx::lane() / 4;
    HeldRow<kDepth> held;
    held.read(shared_.given_centres[from]);
    const float magnitude = RotatedRow<kDtype, kDepth>(held).hold(held, recipe::rotation_gain(kDepth));
    const float scale = recipe::quotient(1, recipe::Peak::of(magnitude, 0).gain(kConfig.type));
    RoundedRow<kConfig.type, kDepth> first, rest;
    first.round(held, kFactor);
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) held.pairs[i / 4][i % 4] = first.error(held, kFactor, i / 4, i % 4);
    rest.round(held, -1 / rest_unit(kConfig.type));
    if (centre >= kCentres) return;
    first.store(centre_rows + 2 * centre * kDepth);
    rest.store(centre_rows + (2 * centre + 1) * kDepth);
    block.centre_scales[centre] = scale;
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      const float2 a = ptx::unpack<kFloat16>(first.pair(i / 4, i % 4)),
                   b = ptx::unpack<kFloat16>(rest.pair(i / 4, i % 4));
      reinterpret_cast<float2*>(shared_.stored_centres[centre] + octet_of(i / 4, ptx::lane()))[i % 4] = {
          fmaf(b.x, rest_unit(kConfig.type), a.x) * scale, fmaf(b.y, rest_unit(kConfig.type), a.y) * scale};
    }
  }

  const WarpRows<kDepth> rows_;
  QuantizeShared& shared_;
  const int missing_;
};

}  // namespace onchip
