// The numbers that generated code reads. The host derives some from others, which spares a kernel their registers.
#pragma once

#include <array>
#include <vector>

#include "core/function.hpp"

namespace onchip::function {

enum Role : uint8_t { kScoreFunction, kMaskFunction };
using Functions = std::array<Function, 2>;  // by Role

struct GivenNumber {
  Role role = kScoreFunction;
  int slot = 0;
};

struct RealRecipe {
  enum Source : uint8_t { kGiven, kScoreUnit, kConstant, kProduct, kReciprocal };

  Source source = kConstant;
  GivenNumber given = {};
  float constant = 0;
  std::array<int, 2> operands = {};  // earlier reals
};

// The arrays of ValuesOf, but for its tensors.
struct Numbers {
  std::vector<GivenNumber> integers, dividers;
  std::vector<RealRecipe> reals;
};

}  // namespace onchip::function
