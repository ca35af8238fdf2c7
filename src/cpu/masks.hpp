// The caller's mask and bias.
#pragma once

#include "common/mask_layout.h"
#include "cpu/buffer.hpp"
#include "cpu/tensors.hpp"

namespace onchip::cpu {

// What mask and bias hold for one panel and one tile of keys.
class MaskTile {
 public:
  MaskTile(const Attention& problem, const TileOps& ops);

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
  KeptKeys kept_;
  bool hides_some_ = false;
  MatrixBuffer bias_rows_;
  Buffer bias_storage_;
  ScoreTile bias_tile_;
};

}  // namespace onchip::cpu
