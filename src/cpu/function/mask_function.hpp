// Applies a mask function to panels: by its bounds where those decide, and else pair by pair.
#pragma once

#include "cpu/function/evaluator.hpp"
#include "cpu/function/mask_bounds.hpp"

namespace onchip::cpu {

class MaskFunction {
 public:
  MaskFunction(const Function& function, const MaskBounds& bounds, const TileOps& ops, bool one_head);

  // Drops leading tiles of `keys` that are hidden from all of the panels, which are in the order of their tokens.
  [[nodiscard]] Range skip_hidden(std::span<const Panel> panels, Range keys) const;

  // As MaskBounds::of.
  [[nodiscard]] MaskContent bound(const Panel& panel, Range keys) const;

  // Clears the bit of each pair that the function hides.
  void hide(const Panel& panel, KeptKeys& kept);

 private:
  const MaskBounds& bounds_;
  const TileOps& ops_;
  int result_;
  Evaluator evaluator_;
};

}  // namespace onchip::cpu
