// What turns q.k into a score. The kernels work with values v whose weight is 2^(gain * v), for a positive gain: that
// leaves plain attention with nothing to do here, since its scale goes into the gain. Under a bias, v is the score
// itself, because any smaller unit would let the most negative float overflow.
#pragma once

#include "common/view.h"

namespace onchip {

struct ScoreKind {
  bool softcap = false;
  bool alibi = false;
  bool odd_scale = false;  // zero, negative or extreme: cannot serve as a gain
  bool dropout = false;
  bool mask = false;
  int bias = 0;  // its dtype, if there is one

  bool operator==(const ScoreKind&) const = default;
};

struct ScoreParams {
  float inner = 1;  // multiplies q.k under a softcap or an odd scale
  float gain = 1;
  float slope_unit = 0;  // turns a slope into steps of v
  float outer = 1;       // turns a shaped score into v, under a bias
  View slopes;
};

struct DropoutParams {
  u64 seed = 0;
  const u64* seed_pointer = nullptr;  // if set, replaces the seed
  u32 threshold = 0;
  float kept_scale = 1;

  [[nodiscard]] ONCHIP_INLINE u64 current_seed() const { return seed_pointer != nullptr ? *seed_pointer : seed; }
};

}  // namespace onchip
