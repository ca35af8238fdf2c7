// The probe kernels' argument and sizes.
#pragma once

#include "common/portable.h"

namespace onchip {

// The members of onchip_probe_kind.
enum class ProbeKind : u8 { kReadGlobal, kChaseGlobal, kReadShared, kChaseShared, kMultiplyBf16, kMultiplyFp8 };

// A row of onchip_probe_args::results.
struct ProbeRecord {
  u64 work, cycles, first_nanosecond, last_nanosecond, checksum;
};

struct ProbeParams {
  static constexpr int kLoadsInFlight = 4;  // of 16 bytes from global memory, by each thread
  static constexpr int kSharedLoads = 16;   // by each thread in a round
  static constexpr int kSharedRoundWords = 32 * kSharedLoads;
  static constexpr int kMostSharedWords = 32 << 10;
  // A round may start at the last word. This is over half of an SM's shared memory, so each CTA has an SM to itself.
  static constexpr int kSharedWords = kMostSharedWords + kSharedRoundWords;

  static ONCHIP_CONSTEXPR bool multiplies(ProbeKind kind) { return kind >= ProbeKind::kMultiplyBf16; }
  static ONCHIP_CONSTEXPR int threads(ProbeKind kind) { return multiplies(kind) ? 256 : 1024; }

  const u32* data = nullptr;
  ProbeRecord* records = nullptr;  // one for each CTA
  u32 words = 0;
  u32 stride = 0;
  int rounds = 0;
};

struct ProbeConfig {
  static constexpr KernelId kKernel{"probe", "sm90/probe/probe.cuh"};

  ProbeKind kind = ProbeKind::kReadGlobal;

  bool operator==(const ProbeConfig&) const = default;

  static ONCHIP_CONSTEXPR int shared_bytes() { return 4 * ProbeParams::kSharedWords; }
};

}  // namespace onchip
