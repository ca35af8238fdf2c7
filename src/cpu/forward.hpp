// The forward pass, wherever its inputs lie.
#pragma once

#include "cpu/operands.hpp"

namespace onchip::cpu {

struct ForwardInputs {
  RowSource q, k, v;
  const Pages* pages = nullptr;  // if set, has the number of keys of each sequence
};

void attend(const Attention& problem, const ForwardInputs& inputs, const TileOps& ops);

}  // namespace onchip::cpu
