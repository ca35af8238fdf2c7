// Finds the centres that the quantiser subtracts. Each of the first CTAs takes 32 channels of V for one KV head of one
// sequence; each of the rest takes one block of K.
#pragma once

#include "portable/quantize/find.cuh"
#include "ptx/convert.cuh"

namespace onchip {

inline constexpr CentresConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
inline constexpr int kDepth = kConfig.depth;

// The finite samples of a channel. They are scaled down as they are added, so that the sum stays finite too.
struct FiniteMean {
  float sum = 0, weight = 0;

  ONCHIP_INLINE void add(float x) {
    constexpr float kShare = 1.0F / recipe::kMostSamplesPerGroup;
    if (!recipe::is_finite(x)) return;
    sum += x * kShare;
    weight += kShare;
  }

  ONCHIP_INLINE float value() const { return weight > 0 ? recipe::quotient(sum, weight) : 0; }
};

// The channels from `at` on, of which `channels` exist; the others are zeros.
ONCHIP_INLINE u32 read_pair(const u16* at, int channels) {
  return channels <= 0 ? 0 : channels == 1 ? *at : *reinterpret_cast<const u32*>(at);
}

// Of two channels. `first` is their address in key 0.
ONCHIP_INLINE float2 group_means(const u16* first, i64 stride, int channels, recipe::Samples samples, int group) {
  constexpr int kBatch = 8;  // divides every number of samples
  u32 pairs[recipe::kMostSamplesPerGroup] = {};
#pragma unroll
  for (int batch = 0; batch < recipe::kMostSamplesPerGroup; batch += kBatch) {
    if (batch >= samples.per_group()) break;
#pragma unroll
    for (int i = batch; i < batch + kBatch; ++i) pairs[i] = read_pair(first + samples.key(group, i) * stride, channels);
  }
  FiniteMean low, high;
#pragma unroll
  for (int batch = 0; batch < recipe::kMostSamplesPerGroup; batch += kBatch) {
    if (batch >= samples.per_group()) break;
#pragma unroll
    for (int i = batch; i < batch + kBatch; ++i) {
      const float2 x = ptx::unpack<kDtype>(pairs[i]);
      low.add(x.x);
      high.add(x.y);
    }
  }
  return {low.value(), high.value()};
}

ONCHIP_INLINE void find_value_centres(const QuantizeParams& params, int number) {
  __shared__ float means[recipe::kSampleGroups][32];
  const int slices = ceil_div(params.layout.v_columns, 32);
  const int centre = quotient(number, slices);
  const int first_channel = (number - centre * slices) * 32;
  const Sequence sequence = params.sequences.at(params.v.heads.floor(centre));

  const int group = threadIdx.x / 16, pair = threadIdx.x % 16 * 2;
  float2 mean = {0, 0};
  if (const int channel = first_channel + pair; sequence.lengths.keys > 0) {
    const View& input = params.v.input;
    const u16* first = input.as<u16>() + input.offset(sequence.kv_origin, 0, params.v.heads.remainder(centre));
    mean = group_means(first + channel, input.token_stride, params.v.dim - channel, {sequence.lengths.keys}, group);
  }
  means[group][pair] = mean.x;
  means[group][pair + 1] = mean.y;
  __syncthreads();

  const int channel = first_channel + threadIdx.x;
  if (threadIdx.x >= 32 || channel >= params.layout.v_columns) return;
  float of_channel[recipe::kSampleGroups];
  for (int i = 0; i < recipe::kSampleGroups; ++i) of_channel[i] = means[i][threadIdx.x];
  // Rounded to V's type, so that the quantiser can put it in the place of keys that do not exist.
  params.v_centres[i64{centre} * params.layout.v_columns + channel] =
      ptx::unpack<kDtype>(ptx::pack<kDtype>(recipe::centre_of(of_channel), 0)).x;
}

// Eight lanes share a key, and each holds four of every 32 channels.
class KeyCentres {
 public:
  ONCHIP_INLINE KeyCentres(const QuantizeParams& params, int number)
      : params_(params), tile_(QuantizeTile::find<false>(params.sequences, params.k, number)) {}

  ONCHIP_INLINE void run() {
    if (tile_.empty() && tile_.slot != 0) return;
    __shared__ alignas(16) float samples[recipe::kKeySamples][kDepth];
    __shared__ alignas(16) float mean[kDepth];
    __shared__ recipe::Distances distances[recipe::kKeySamples];
    const float* const centres[] = {mean, samples[0], samples[recipe::kKeySamples - 1]};

    const int sample = threadIdx.x / 8;
    read_key(recipe::sampled_key(sample, tile_.missing));
    const bool wild = !recipe::is_finite(to_origin_);
    if (wild) to_origin_ = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      key_[i] = wild ? float4{} : key_[i];
      *reinterpret_cast<float4*>(samples[sample] + channel(i)) = key_[i];
    }
    const bool any_wild = __syncthreads_or(wild);
    for (int at = threadIdx.x; at < kDepth; at += QuantizeParams::kCentresThreads) {
      float sum = 0;
      for (const auto& row : samples) sum += row[at];
      mean[at] = sum * (1.0F / recipe::kKeySamples);
    }
    __syncthreads();
    const recipe::Distances own = distances_to(centres);
    if (threadIdx.x % 8 == 0) distances[sample] = own;
    __syncthreads();

    const int lane = ptx::lane(), judged = lane % recipe::kKeySamples;
    const recipe::Distances of_lane = distances[judged];
    const float nearest = __uint_as_float(__reduce_min_sync(ptx::kAllLanes, __float_as_uint(of_lane.to[kMeanKey])));
    const bool mixed = any_wild || __any_sync(ptx::kAllLanes, of_lane.is_apart(judged, nearest));
    const bool has_mean =
        recipe::mean_stands_out(sum_over<16>(of_lane.to[kNoCentre]), sum_over<16>(of_lane.to[kMeanKey]));
    if (threadIdx.x == 0) block().mixed = mixed;
    if (!mixed) {
      if (threadIdx.x < kQuantizedBlockKeys) block().own[threadIdx.x] = KeyScale::of(kMeanKey, kMeanKey);
      if (threadIdx.x < 32) write_centres({0, kCentres}, mean, has_mean);
      return;
    }

    const int centre = threadIdx.x / 32;
    write_centres({centre, centre + 1},
                  centre == kMeanKey    ? mean
                  : centre == kFirstKey ? centres[1]
                                        : centres[2],
                  centre != kNoCentre);
#pragma unroll 1
    for (int key = sample; key < kQuantizedBlockKeys; key += recipe::kKeySamples) {
      read_key(max(key, tile_.missing));
      const KeyScale chosen = distances_to(centres).choose(key <= tile_.missing, key == kQuantizedBlockKeys - 1);
      if (threadIdx.x % 8 == 0) block().own[place_in_block(key)] = chosen;
    }
  }

 private:
  static constexpr int kQuads = kDepth / 32;

  static ONCHIP_INLINE int channel(int quad) { return 32 * quad + threadIdx.x % 8 * 4; }

  template <int kLanes>
  static ONCHIP_INLINE float sum_over(float x) {
    for (int mask = 1; mask < kLanes; mask *= 2) x += __shfl_xor_sync(ptx::kAllLanes, x, mask);
    return x;
  }

  ONCHIP_INLINE KeyBlock& block() const { return params_.key_blocks[tile_.block(params_.layout)]; }

  ONCHIP_INLINE void read_key(int key) {
    const View& input = params_.k.input;
    const u16* row = input.as<u16>() + input.offset(tile_.origin, tile_.first_token + key, tile_.head);
    const int dim = tile_.empty() ? 0 : params_.k.dim;
    uint2 loaded[kQuads];
    if (dim == kDepth) {
      for (int i = 0; i < kQuads; ++i) loaded[i] = *reinterpret_cast<const uint2*>(row + channel(i));
    } else {
      const auto pair = [&](int at) { return read_pair(row + at, dim - at); };
#pragma unroll
      for (int i = 0; i < kQuads; ++i) loaded[i] = {pair(channel(i)), pair(channel(i) + 2)};
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float2 low = ptx::unpack<kDtype>(loaded[i].x), high = ptx::unpack<kDtype>(loaded[i].y);
      key_[i] = {low.x, low.y, high.x, high.y};
    }
    to_origin_ = distance([](int) { return float4{}; });
  }

  // Squared.
  template <typename Quad>
  ONCHIP_INLINE float distance(Quad other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 a = key_[i], b = other(channel(i));
      const float steps[] = {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w};
      for (const float step : steps) sum = fmaf(step, step, sum);
    }
    return sum_over<8>(sum);
  }

  ONCHIP_INLINE recipe::Distances distances_to(const float* const (&centres)[3]) const {
    const auto to = [&](const float* row) {
      return distance([&](int at) { return *reinterpret_cast<const float4*>(row + at); });
    };
    return {{to(centres[0]), to(centres[1]), to(centres[2]), to_origin_}};
  }

  // A warp rotates a vector, and stores it as two rows of E4M3 for each of these centres. A lane holds one of every 32
  // channels.
  ONCHIP_INLINE void write_centres(Range centres, const float* from, bool exists) const {
    constexpr int kCount = kDepth / 32;
    const int lane = ptx::lane();
    float x[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float gain =
          recipe::flips_sign(32 * i + lane) ? -recipe::rotation_gain(kDepth) : recipe::rotation_gain(kDepth);
      x[i] = exists ? from[32 * i + lane] * gain : 0;
#pragma unroll
      for (int bit = 1; bit < 32; bit *= 2) {
        x[i] = __shfl_xor_sync(ptx::kAllLanes, x[i], bit) + (lane & bit ? -x[i] : x[i]);
      }
    }
#pragma unroll
    for (int bit = 1; bit < recipe::rotation_width(kDepth) / 32; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i & bit) continue;
        const float low = x[i], high = x[i + bit];
        x[i] = low + high;
        x[i + bit] = low - high;
      }
    }
    float largest = 0;
    for (const float value : x) largest = fmaxf(largest, fabsf(value));
    const float scale =
        recipe::centre_scale(__uint_as_float(__reduce_max_sync(ptx::kAllLanes, __float_as_uint(largest))));
    if (centres.contains(lane)) block().centre_scales[lane] = scale;
    u8* const rows = params_.centre_rows(tile_.block(params_.layout), 0) + lane;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float value = recipe::quotient(x[i], scale);
      const u8 high = ptx::pack_e4m3(value, 0, 0, 0);
      const u8 low = ptx::pack_e4m3(value - ptx::unpack<kFloat16>(ptx::e4m3_to_halves(high)).x, 0, 0, 0);
      for (int centre = centres.begin; centre < centres.end; ++centre) {
        rows[2 * centre * kDepth + 32 * i] = high;
        rows[(2 * centre + 1) * kDepth + 32 * i] = low;
      }
    }
  }

  const QuantizeParams& params_;
  const QuantizeTile tile_;
  float4 key_[kQuads];
  float to_origin_;
};

static_assert(QuantizeParams::kCentresThreads == 8 * recipe::kKeySamples);
static_assert(QuantizeParams::kCentresThreads == 16 * recipe::kSampleGroups);
static_assert(QuantizeParams::kCentresThreads == 32 * kCentres);

extern "C" __global__ void __launch_bounds__(QuantizeParams::kCentresThreads)
    onchip_centres(const __grid_constant__ QuantizeParams params) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because the quantiser reads the inputs without one
  if (blockIdx.x < params.v_centre_ctas) return find_value_centres(params, blockIdx.x);
  KeyCentres(params, blockIdx.x - params.v_centre_ctas).run();
}

}  // namespace onchip
