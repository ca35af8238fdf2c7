// Chooses the MLA kernel's config and its stream-K workers. Only shapes decide: the lengths may be on the device.
#pragma once

#include <vector>

#include "gpu/plan/common.hpp"
#include "sm90/mla/params.h"

namespace onchip::plan {

struct MlaPlan {
  MlaConfig config;
  MlaWork work;
  int blocks = 0;
  int lists = 0;  // of parts, for the combine kernel; 0 if no tile can be cut
  // See MlaParams.
  int run_keys = 0;
  bool read_once = false;
  int prefetched_blocks = 0;
  bool paced = false;

  int combine_threads = 0;

  // Offsets in the workspace.
  size_t lists_at = 0;
  size_t softmaxes_at = 0;
  size_t sums_at = 0;
};

// Contiguous keys as a cache without lengths or a table: each sequence has one page, or all share one if packed.
Paged as_one_page_each(const Attention& problem);

// All that such a call may need, at any batch size, length and head count.
std::vector<MlaConfig> mla_configs(const Paged& paged);
MlaPlan plan_mla(const Paged& paged, const Sequences& sequences, const Machine& machine, Arena& arena);

// If not, the call goes the way of ordinary attention.
bool has_mla_kernel(const Attention& problem, const Arch& arch);
bool has_mla_kernel(const Paged& paged, const Arch& arch);

// Whether the kernel can decode these ordinary heads. It then takes the sequences that fit one tile.
bool can_decode_tall(const Paged& paged, const Arch& arch);

}  // namespace onchip::plan
