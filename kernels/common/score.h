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

// What gives a row its weights back in the backward pass: they are 2^(gain * (v - reference) + shift). Most rows have
// reference 0, and minus their LSE in base 2 for a shift.
struct alignas(8) RowSoftmax {
  // From here on, an LSE is too coarse to give the weights back, so the row's softmax is run again.
  static constexpr float kHugeLse = 0x1p14F;

  float reference, shift;

  static ONCHIP_CONSTEXPR RowSoftmax weightless() { return {0, kMinusInfinity}; }
  // A row without keys whose Q or dO is not finite. Loaders turn those into zeros.
  static ONCHIP_CONSTEXPR RowSoftmax spoilt() { return {1, kMinusInfinity}; }

  [[nodiscard]] ONCHIP_CONSTEXPR bool has_weights() const { return shift != kMinusInfinity; }
  [[nodiscard]] ONCHIP_CONSTEXPR bool is_spoilt() const { return reference != 0 && !has_weights(); }
};

struct DropoutParams {
  u64 seed = 0;
  const u64* seed_pointer = nullptr;  // if set, replaces the seed
  u32 threshold = 0;
  float kept_scale = 1;

  [[nodiscard]] ONCHIP_INLINE u64 current_seed() const { return seed_pointer != nullptr ? *seed_pointer : seed; }
};

}  // namespace onchip
