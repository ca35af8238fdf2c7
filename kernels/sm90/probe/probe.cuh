// The kernels of onchip_probe. Each CTA times itself, so launching costs nothing.
#pragma once

#include "ptx/control.cuh"
#include "ptx/measure.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/probe/params.h"

namespace onchip {

inline constexpr ProbeConfig kConfig = ONCHIP_CONFIG;
inline constexpr ProbeKind kProbe = kConfig.kind;
inline constexpr int kProbeThreads = ProbeParams::threads(kProbe);

extern __shared__ __align__(1024) u32 probe_words[];

// Every loaded or computed value goes into the checksum, so that the compiler can drop none.
struct Tally {
  u64 work = 0;      // of the block
  u64 checksum = 0;  // of the thread
};

// No two threads read the same address, so none finds in L2 what another has just fetched.
ONCHIP_INLINE Tally read_global(const ProbeParams& params) {
  constexpr int kLoads = ProbeParams::kLoadsInFlight;
  const u64 apart = u64{gridDim.x} * kProbeThreads * params.stride;
  const u32 steps = params.words / 4 / (apart * kLoads);
  const u64 first = (u64{blockIdx.x} * kProbeThreads + threadIdx.x) * params.stride;
  u32 sum = 0;
  for (int round = 0; round < params.rounds; ++round) {
    const uint4* from = reinterpret_cast<const uint4*>(params.data) + first;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      uint4 loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i, from += apart) loaded[i] = ptx::load_past_l1(from);
      for (const uint4& x : loaded) sum += x.x + x.y + x.z + x.w;
    }
  }
  return {u64{steps} * params.rounds * kLoads * kProbeThreads * sizeof(uint4), sum};
}

ONCHIP_INLINE Tally chase_global(const ProbeParams& params) {
  if (threadIdx.x != 0) return {};
  u32 word = 0;
  for (int round = 0; round < params.rounds; ++round) {
    word = min(ptx::load_past_l1(params.data + word), params.words - 1);
  }
  return {static_cast<u64>(params.rounds), word};
}

// A warp's loads are a whole row of banks apart, so all of them meet the same conflicts.
ONCHIP_INLINE Tally read_shared(const ProbeParams& params) {
  u32 word = threadIdx.x * params.stride % params.words;
  u32 sum = 0;
  for (int round = 0; round < params.rounds; ++round) {
    const u32 address = ptx::shared_address(probe_words + word);
#pragma unroll
    for (int i = 0; i < ProbeParams::kSharedLoads; ++i) sum += ptx::load_shared_word(address + i * 32 * sizeof(u32));
    word += ProbeParams::kSharedRoundWords;
    if (word >= params.words) word -= params.words;
  }
  return {u64{sizeof(u32)} * params.rounds * ProbeParams::kSharedLoads * kProbeThreads, sum};
}

ONCHIP_INLINE Tally chase_shared(const ProbeParams& params) {
  if (threadIdx.x != 0) return {};
  const u32 start = ptx::shared_address(probe_words);
  u32 address = start;
#pragma unroll 32
  for (int round = 0; round < params.rounds; ++round) address = ptx::load_shared_word(address);
  return {static_cast<u64>(params.rounds), (address - start) / sizeof(u32)};
}

// Two warpgroups, so that the tensor cores have the products of one while the other waits for its own.
template <int kDtype>
ONCHIP_INLINE Tally multiply(const ProbeParams& params) {
  constexpr int kRows = 64, kColumns = 256, kDepth = kDtype == kE4M3 ? 32 : 16, kProducts = 16;
  constexpr int kRow16 = 128 / 16, kDepth16 = 32 / 16;  // in the descriptors' unit of 16 bytes
  const u32 b = ptx::shared_address(probe_words) / 16;
  const u32 a = b + (kColumns + ptx::uniform(threadIdx.x / 128) * kRows) * kRow16;
  float sums[kColumns / 2] = {};
  for (int round = 0; round < params.rounds; ++round) {
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const u32 offset = i * kDepth16 % kRow16;
      ptx::Wgmma<kColumns>::run<kDtype, 0, 0>(sums, ptx::wgmma_descriptor(a + offset, 0),
                                              ptx::wgmma_descriptor(b + offset, 0), 1);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  }
  float total = 0;
#pragma unroll
  for (const float sum : sums) total += fabsf(sum);
  constexpr u64 kRoundFlops = u64{2} * kRows * kColumns * kDepth * kProducts * (kProbeThreads / 128);
  return {kRoundFlops * params.rounds, __float2ull_rz(total)};
}

// Brings the data to where it is to be timed.
ONCHIP_INLINE void prepare(const ProbeParams& params) {
  if constexpr (kProbe == ProbeKind::kChaseGlobal) {
    u32 sum = 0;
    for (u32 word = threadIdx.x * params.stride; word < params.words; word += kProbeThreads * params.stride) {
      sum += ptx::load_past_l1(params.data + word);
    }
    static_cast<volatile u32*>(probe_words)[threadIdx.x] = sum;
  } else if constexpr (kProbe != ProbeKind::kReadGlobal) {
    for (u32 word = threadIdx.x; word < ProbeParams::kSharedWords; word += kProbeThreads) {
      const u32 value = params.data[word % params.words];
      const u32 link = ptx::shared_address(probe_words + min(value, params.words - 1));
      probe_words[word] = kProbe == ProbeKind::kChaseShared ? link : value;
    }
    ptx::publish_shared_writes();
  }
}

ONCHIP_INLINE Tally run(const ProbeParams& params) {
  if constexpr (kProbe == ProbeKind::kReadGlobal) return read_global(params);
  if constexpr (kProbe == ProbeKind::kChaseGlobal) return chase_global(params);
  if constexpr (kProbe == ProbeKind::kReadShared) return read_shared(params);
  if constexpr (kProbe == ProbeKind::kChaseShared) return chase_shared(params);
  if constexpr (kProbe == ProbeKind::kMultiplyBf16) return multiply<kBFloat16>(params);
  if constexpr (kProbe == ProbeKind::kMultiplyFp8) return multiply<kE4M3>(params);
}

struct Moment {
  u64 cycle = 0, nanosecond = 0;
};

// The clocks wait for the barrier's result, since a warp may run on past a plain one until it next touches memory.
ONCHIP_INLINE Moment when_all_have_arrived() {
  if (__syncthreads_count(1) != kProbeThreads) return {};
  return {static_cast<u64>(clock64()), ptx::nanoseconds()};
}

extern "C" __global__ void __launch_bounds__(kProbeThreads, 1)
    onchip_probe(const __grid_constant__ ProbeParams params) {
  ptx::wait_for_previous_kernel();
  prepare(params);
  const Moment first = when_all_have_arrived();
  const Tally tally = run(params);
  const Moment last = when_all_have_arrived();
  ProbeRecord& record = params.records[blockIdx.x];
  if (threadIdx.x == 0) record = {tally.work, last.cycle - first.cycle, first.nanosecond, last.nanosecond, 0};
  __syncthreads();
  atomicAdd(&record.checksum, tally.checksum);
}

}  // namespace onchip
