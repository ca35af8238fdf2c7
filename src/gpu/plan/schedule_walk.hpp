// Follows a plan's tiles on the host, to learn what they compute, what they read and when the last one ends.
#pragma once

#include <functional>

#include "common/work_grid.h"
#include "gpu/arch.hpp"

namespace onchip::plan {

struct Schedule {
  WorkGrid grid;  // of an unpacked batch
  Visibility visibility;
  Lengths lengths;
  int splits = 1;
  std::function<int(const WorkItem&)> blocks_of;  // that a tile streams
};

struct Walk {
  double blocks = 0;
  double filled_blocks = 0;  // each counted by the share of its tile's tokens that exist
  double busy = 0;           // an SM's mean time, in blocks
  double span = 0;           // the time until the last one is done
};

// `tile_cost` is the time to start and finish a tile, in blocks.
Walk walk(const Schedule& schedule, double tile_cost, const Machine& machine);

// Of one head of one sequence.
double visible_scores(const Visibility& visibility, Lengths lengths);

bool stays_in_l2(double bytes, const Machine& machine);

// The streamed tokens that come from HBM, over all sequences and KV heads, when each has `token_bytes`.
double fetched_tokens(const Schedule& schedule, double token_bytes, const Machine& machine);

}  // namespace onchip::plan
