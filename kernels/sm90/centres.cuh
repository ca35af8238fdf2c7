// Estimates the centres of K and V for the quantiser; a block takes one of them, for one KV head of one sequence. It
// expects the constant kDtype.
#pragma once

#include "ptx/control.cuh"
#include "ptx/convert.cuh"
#include "sm90/quantize_params.h"

namespace onchip {

inline constexpr int kMostChannels = 256;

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

// Of the first `channels` (1, or else 2) at `first`, the address of key 0.
ONCHIP_INLINE float2 group_means(const u16* first, i64 stride, int channels, recipe::Samples samples, int group) {
  constexpr int kBatch = 8;  // divides every number of samples
  u32 pairs[recipe::kMostSamplesPerGroup] = {};
#pragma unroll
  for (int batch = 0; batch < recipe::kMostSamplesPerGroup; batch += kBatch) {
    if (batch >= samples.per_group()) break;
#pragma unroll
    for (int i = batch; i < batch + kBatch; ++i) {
      const u16* at = first + samples.key(group, i) * stride;
      pairs[i] = channels == 1 ? *at : *reinterpret_cast<const u32*>(at);
    }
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

// Every thread of the block calls this, and the first `depth` hold a channel each.
ONCHIP_INLINE float rotated(float x, int depth) {
  __shared__ float exchange[kMostChannels];
  const int channel = threadIdx.x;
  x *= recipe::flips_sign(channel) ? -recipe::rotation_gain(depth) : recipe::rotation_gain(depth);
  for (int bit = 1; bit < recipe::rotation_width(depth); bit *= 2) {
    float partner = __shfl_xor_sync(ptx::kAllLanes, x, bit % 32);
    if (bit >= 32) {
      __syncthreads();  // the last round's partners have been read
      if (channel < depth) exchange[channel] = x;
      __syncthreads();
      if (channel < depth) partner = exchange[channel ^ bit];
    }
    x = channel & bit ? partner - x : partner + x;
  }
  return x;
}

extern "C" __global__ void __launch_bounds__(recipe::kSampleGroups* kMostChannels / 2)
    onchip_centres(const __grid_constant__ QuantizeParams params) {
  __shared__ float means[recipe::kSampleGroups][kMostChannels];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const bool of_keys = blockIdx.x % 2 == 0;
  const QuantizeParams::Tensor& tensor = of_keys ? params.k : params.v;
  const int columns = of_keys ? params.layout.depth : params.layout.v_columns;
  const int centre_index = blockIdx.x / 2;
  const int index = tensor.heads.floor(centre_index);
  const Sequence sequence = params.sequences.at(index);

  const int pairs = blockDim.x / recipe::kSampleGroups;
  const int group = threadIdx.x / pairs;
  const int channel = threadIdx.x % pairs * 2;
  float2 mean = {0, 0};
  if (channel < tensor.dim && sequence.lengths.keys > 0) {
    const View& input = tensor.input;
    const u16* first = input.as<u16>() + input.offset(sequence.kv_origin, 0, tensor.heads.remainder(centre_index));
    mean = group_means(first + channel, input.token_stride, tensor.dim - channel, {sequence.lengths.keys}, group);
  }
  means[group][channel] = mean.x;
  means[group][channel + 1] = mean.y;
  __syncthreads();  // from here on a thread has one channel

  float centre = 0;
  if (threadIdx.x < columns) {
    float of_channel[recipe::kSampleGroups];
    for (int i = 0; i < recipe::kSampleGroups; ++i) of_channel[i] = means[i][threadIdx.x];
    centre = recipe::centre_of(of_channel);
  }
  // V's centre is rounded to V's type, so that the quantiser can put it in the place of keys that do not exist.
  centre = of_keys ? rotated(centre, columns) : ptx::unpack<kDtype>(ptx::pack<kDtype>(centre, 0)).x;
  if (threadIdx.x < columns) tensor.centres[i64{centre_index} * columns + threadIdx.x] = centre;
}

}  // namespace onchip
