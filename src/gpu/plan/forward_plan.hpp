// Chooses the tile, GQA packing, split-KV and the order of work for a forward pass.
#pragma once

#include <cstddef>

#include "common/forward_work.h"
#include "core/problem.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "gpu/plan/mask_plan.hpp"

namespace onchip::plan {

// How a call is cut into tiles.
struct ForwardCut {
  ForwardKernel kernel;
  int gqa_heads = 1;   // GQA packing: query heads that share a tile
  int splits = 1;      // of split-KV
  double seconds = 0;  // roughly, if all tiles take as long
};

struct ForwardPlan {
  ForwardKernel kernel;
  ForwardWork work;
  int blocks = 0;  // CTAs, or clusters of halves; 0: nothing to do

  // Offsets in the workspace. With splits, it holds each one's float32 output and LSE.
  size_t counter_at = 0;
  size_t outs_at = 0;
  size_t lses_at = 0;
  size_t lse_rests_at = 0;  // in natural units: the rounding error of each LSE
  MaskSpace masks{};
};

// Planning has two steps, because the lengths of a paged call are known only on the device. Its cut is chosen for a
// stand-in with likely lengths.
ForwardCut choose_cut(const Attention& problem, KeySource source, const Machine& machine);
int most_splits(const Attention& problem, const ForwardKernel& kernel, const Machine& machine);
ForwardPlan lay_out(const Attention& problem, const Sequences& sequences, const ForwardCut& cut, const Machine& machine,
                    Arena& arena);

}  // namespace onchip::plan
