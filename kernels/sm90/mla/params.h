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
  static constexpr int kStages = 3;
  static constexpr int kScaledChannels = 128;  // of an E4M3 latent, that share a scale

  int dtype = kBFloat16;
  int head_dim = 576;  // V's dim, or one slab more
  int v_dim = 512;
  KeySource source;  // contiguous keys count as one page a sequence
  ScoreKind score;
  int cluster = 1;  // CTAs that share each TMA copy

  bool operator==(const MlaConfig&) const = default;

  // A stage has one slab beyond V. What registers cannot hold of Q is a slab and 16 columns.
  [[nodiscard]] ONCHIP_CONSTEXPR int shared_bytes() const {
    return kStages * tile_bytes(kMlaKeys, v_dim + kSlabColumns) + 2 * kMlaRows * (kSlabColumns + 16) + kControlBytes;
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
  TensorMap latent_map, rope_map;
  MlaWork work;
  Pages pages;
  // `latent` has the channels of K that are also V, and `rope` any others.
  View q, latent, rope, scales, indices;
  ScoreParams score;
  MlaPartials partials;
  MlaResults results;
  int run_keys = 0;        // of a TMA box
  bool read_once = false;  // so L2 need not keep the keys
};

struct MlaCombineConfig {
  static constexpr KernelId kKernel{"mla_combine", "sm90/mla/combine.cuh", true};

  bool operator==(const MlaCombineConfig&) const = default;
};

struct MlaCombineParams {
  static constexpr int kWarps = 8;

  MlaWork work;
  MlaPartials partials;
  MlaResults results;
  int dim = 0;
};

}  // namespace onchip
