// The centres that the quantiser takes out of K and V, by common/quantize_recipe.h.
#pragma once

#include <array>

#include "common/quantize_recipe.h"
#include "cpu/sequences.hpp"

namespace onchip::cpu {

// Of a whole KV head, which must have keys.
void find_value_centres(const Attention& inputs, const TileOps& ops, const Work& head, float* centres);

// Of one block of keys, before their rotation.
class KeyCentres {
 public:
  KeyCentres(Matrix keys, int count, int dim);

  [[nodiscard]] bool mixed() const { return mixed_; }
  [[nodiscard]] const RowValues& at(int centre) const { return centres_[centre]; }
  [[nodiscard]] KeyScale chosen_by(const float* key, bool is_first, bool is_last) const {
    return mixed_ ? distances(key).choose(is_first, is_last) : KeyScale::of(kMeanKey, kMeanKey);
  }

 private:
  [[nodiscard]] recipe::Distances distances(const float* key) const;

  int dim_;
  bool mixed_ = false;
  std::array<RowValues, kCentres> centres_ = {};
};

}  // namespace onchip::cpu
