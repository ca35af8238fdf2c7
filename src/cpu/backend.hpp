// The CPU backend. Each function returns when its result is written, and accepts empty problems.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

// The instruction sets that this processor can run, narrowest first.
std::vector<const TileOps*> supported_tile_ops();

// The widest of them that is no wider than the one named. Null or empty means no limit.
const TileOps& widest_tile_ops(const char* limit);

// The one that calls use: the widest that ONCHIP_CPU_ISA allows.
const TileOps& chosen_tile_ops();

int thread_count();

void forward(const Attention& problem, const TileOps& ops);
void backward(const Backward& problem, const TileOps& ops);
void merge(const Merge& problem, const TileOps& ops);
void quantize(const Quantize& problem, const TileOps& ops);
void paged(const Paged& problem, const TileOps& ops);
void append(const Append& problem, const TileOps& ops);
void prepare_mask(const PrepareMask& problem);
void classify_tiles(const Classify& problem, const TileOps& ops);

}  // namespace onchip::cpu
