// Finds the centres that the quantiser subtracts from V. Each CTA takes 32 channels of one KV head of one sequence.
#pragma once

#include "portable/quantize/params.h"
#include "ptx/control.cuh"
#include "ptx/convert.cuh"

namespace onchip {

inline constexpr ValueCentresConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;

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

extern "C" __global__ void __launch_bounds__(kConfig.kThreads)
    onchip_value_centres(const __grid_constant__ QuantizeParams params) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // after the wait, because the quantiser reads the inputs without one
  const int number = blockIdx.x;
  __shared__ float means[recipe::kSampleGroups][32];
  const int slices = ceil_div(params.layout.v_columns, 32);
  const int centre = quotient(number, slices);
  const int first_channel = (number - centre * slices) * 32;
  const Sequence sequence = params.sequences.at(params.kv_heads.floor(centre));

  const int group = threadIdx.x / 16, pair = threadIdx.x % 16 * 2;
  float2 mean = {0, 0};
  if (const int channel = first_channel + pair; sequence.lengths.keys > 0) {
    const View& input = params.v;
    const u16* first = input.as<u16>() + input.offset(sequence.kv_origin, 0, params.kv_heads.remainder(centre));
    mean = group_means(first + channel, input.token_stride, params.v_dim - channel, {sequence.lengths.keys}, group);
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

}  // namespace onchip
