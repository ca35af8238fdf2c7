// The choice of instruction set, and the backend's functions with that choice left to the caller.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

// Those that this processor can run, narrowest first.
std::vector<const TileOps*> supported_tile_ops();

// The widest supported set that is no wider than the one named. Null or empty means no limit.
const TileOps& widest_tile_ops(const char* limit);

void forward(const Attention& problem, const TileOps& ops);
void backward(const Backward& problem, const TileOps& ops);
void merge(const Merge& problem, const TileOps& ops);
void quantize(const Quantize& problem, const TileOps& ops);
void paged(const Paged& problem, const TileOps& ops);
void append(const Append& problem, const TileOps& ops);

}  // namespace onchip::cpu
