// The configs and arguments of the MLA kernel and of its combine kernel.
#pragma once

#include "portable/decode/params.h"
#include "sm90/common/shape.h"
#include "sm90/common/tensor_map.h"
#include "sm90/mla/work.h"

namespace onchip {

struct MlaConfig {
  static constexpr KernelId kKernel{"mla", "sm90/mla/mla.cuh", true};
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kScaledChannels = 128;  // of an E4M3 latent, that share a scale

  int dtype = kBFloat16;
  int head_dim = 576;
  int v_dim = 512;
  bool v_in_k = true;  // then K has at most one slab more; without it, the kernel decodes ordinary heads of 128
  KeySource source;    // contiguous keys count as one page a sequence
  ScoreKind score;
  int cluster = 1;  // CTAs that share each TMA copy

  bool operator==(const MlaConfig&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR int cluster_ctas() const { return cluster; }
  [[nodiscard]] ONCHIP_CONSTEXPR int stages() const { return v_in_k ? 3 : 4; }
  // ptxas keeps wgmma's operands out of a thread's first 24 registers and its last 2. That leaves none for a loader
  // warpgroup. Ordinary heads leave room for the combine kernel, which then holds up no CTA of the next call.
  [[nodiscard]] ONCHIP_CONSTEXPR int value_registers() const { return v_in_k ? 160 : 72; }
  [[nodiscard]] ONCHIP_CONSTEXPR int score_registers() const { return v_in_k ? 184 : 120; }
  // The channels of K that are not V's.
  [[nodiscard]] ONCHIP_CONSTEXPR int k_dim() const { return v_in_k ? head_dim - v_dim : head_dim; }
  // P needs a slab even where K has none.
  [[nodiscard]] ONCHIP_CONSTEXPR int k_columns() const { return max(k_dim(), kSlabColumns); }
  [[nodiscard]] ONCHIP_CONSTEXPR int stage_bytes() const { return tile_bytes(kMlaKeys, v_dim + k_columns()); }

  // What registers cannot hold of a latent Q is a slab and 16 columns. A longer ring has more barriers.
  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    return stages() * stage_bytes() + (v_in_k ? 2 * kMlaRows * (kSlabColumns + 16) : kControlBytes) + kControlBytes;
  }
};

struct MlaPartials {
  MlaPartList* lists = nullptr;  // two for each worker; null under `deterministic`
  PartSoftmax* softmaxes = nullptr;
  float* sums = nullptr;
};

struct MlaResults {
  View out, lse, sinks;
  bool aligned_out = false;
};

struct MlaParams {
  TensorMap v_map, k_map;
  MlaWork work;
  Pages pages;
  View q, v, k, scales, indices;  // `k` has only the channels that are not V's
  ScoreParams score;
  TreeMask tree;
  MlaPartials partials;
  MlaResults results;
  int run_keys = 0;              // of a TMA box
  bool read_once = false;        // so L2 need not keep the keys
  bool follows_forward = false;  // that kernel has waited for the inputs, and writes other rows
  int prefetched_blocks = 0;     // under PDL; at most one for each 64 threads
  bool paced = false;            // see MlaLoader::pace
};

struct MlaCombineConfig {
  static constexpr KernelId kKernel{"mla_combine", "sm90/mla/combine.cuh", true};

  bool operator==(const MlaCombineConfig&) const = default;
};

struct MlaCombineParams {
  MlaWork work;
  MlaPartials partials;
  MlaResults results;
  int dim = 0;
};

}  // namespace onchip
