// Decides, without evaluating a mask function, whether it hides or keeps a whole box of pairs. It runs the function
// on intervals. Reals get no bounds, so what depends on them stays undecided.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "cpu/function/tensor_bounds.hpp"

namespace onchip::cpu {

// Some rows of one sequence. No range is empty.
struct RowBox {
  int batch = 0;
  Range heads;
  Range rows;
  int first_position = 0;  // of row 0
};

// All threads of a call share one.
class MaskBounds {
 public:
  // `pairs` is how many the call has. A tensor is worth a summary only if it is much smaller than that.
  MaskBounds(const Function& function, double pairs);
  explicit MaskBounds(const Attention& problem)
      : MaskBounds(problem.mask_mod,
                   1.0 * problem.tensor_batch() * problem.heads * problem.q_tokens * problem.kv_tokens) {}

  // What the box may hold: a field that is false is certain, and one that is true is not.
  [[nodiscard]] MaskContent of(const RowBox& box, Range keys) const;

 private:
  Function function_;
  std::vector<TensorBounds> tensors_;
};

}  // namespace onchip::cpu
