// The generated code of a call's score and mask functions. It is made once for each structure.
#pragma once

#include <cstddef>
#include <string>

#include "gpu/function/analysis.hpp"
#include "gpu/function/numbers.hpp"

namespace onchip::function {

struct TensorLoad {
  int tensor = 0;  // its slot in the score function
  LearnedLoad load;
};

struct Program {
  Kind kind;
  std::string code;
  Numbers numbers;
  unsigned mask_uses = 0;
  std::vector<int> summarised_sides;  // of the mask function's tensors
  std::vector<TensorLoad> loads;      // of reals, by which the score has a derivative
};

// Either function may be absent. Programs live as long as the process.
const Program& program_of(const Functions& functions);
const Program& program_of(const Kind& kind);

Tensor tensor_of(const onchip_tensor& tensor);

// The bytes of the program's ValuesOf. `summaries` has an entry for each of the mask function's tensors.
std::vector<std::byte> values_of(const Functions& functions, float score_unit, std::span<Interval* const> summaries);

}  // namespace onchip::function
