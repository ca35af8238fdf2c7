// Chooses the decode kernel's config and its stream-K workers.
#pragma once

#include <cstddef>
#include <optional>

#include "gpu/plan/common.hpp"
#include "portable/decode/params.h"

namespace onchip::plan {

inline constexpr int kHeadWarpCounts[] = {1, 2, 4};

struct DecodePlan {
  DecodeConfig config;
  DecodeWork work;
  int blocks = 0;  // 0: the forward kernel takes every sequence
  bool lockstep = false;
  // For the combine kernel; see DecodeCombineParams.
  int part_lanes = 32;
  int row_warps = 1;

  // Offsets in the workspace.
  size_t lists_at = 0;
  size_t softmaxes_at = 0;
  size_t sums_at = 0;
};

CacheFormat cache_format(const Paged& problem);
// If not, the forward kernel takes every sequence.
bool is_decodable(const Paged& problem);
// Nothing if so many warps of a head do not fit the shared memory. One always does.
std::optional<DecodeConfig> decode_config(const Paged& problem, int head_warps, const Arch& arch);
DecodePlan plan_decode(const Paged& paged, const Sequences& sequences, const Machine& machine, Arena& arena);

}  // namespace onchip::plan
