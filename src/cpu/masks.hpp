// The caller's mask, mask function and bias.
#pragma once

#include <optional>

#include "common/mask_layout.h"
#include "cpu/buffer.hpp"
#include "cpu/function/mask_function.hpp"
#include "cpu/tensors.hpp"

namespace onchip::cpu {

// What they hold for one panel and one tile of keys.
class MaskTile {
 public:
  MaskTile(const Attention& problem, const MaskBounds& bounds, const TileOps& ops);

  // Drops leading tiles of `keys` that the function hides from all of the panels.
  [[nodiscard]] Range skip_hidden(std::span<const Panel> panels, Range keys) const {
    return function_ ? function_->skip_hidden(panels, keys) : keys;
  }

  // Narrows `keys` to the span that some row keeps. The other functions then apply to that span.
  Range load(const Panel& panel, Range keys);

  [[nodiscard]] bool hides_some() const { return hides_some_; }
  [[nodiscard]] bool hides(int row, int key) const;
  void fill_hidden(const Panel& panel, ScoreTile tile, float value) const;
  void add_bias(const Panel& panel, ScoreTile scores) const;

 private:
  void read_mask(const Panel& panel, Range keys);
  void read_bias(const Panel& panel, Range keys);
  [[nodiscard]] MaskContent prepared_content(const Panel& panel, Range keys) const;
  Range narrow_to_kept(const Panel& panel);

  bool is_tree_;
  const View& mask_;
  const View& bias_;
  const TileOps& ops_;
  PreparedMask prepared_;
  std::optional<MaskFunction> function_;
  KeptKeys kept_;
  bool hides_some_ = false;
  MatrixBuffer bias_rows_;
  Buffer bias_storage_;
  ScoreTile bias_tile_;
};

}  // namespace onchip::cpu
