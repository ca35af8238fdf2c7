// What turns q.k into a score: the options, and the traits by which the planner and the kernels tell them apart.
//
// Kernels work with scores in a unit of their own: P is 2^(gain * score), for a positive gain. Plain attention then has
// nothing to compute, since its scale is folded into the gain. Under a bias or a score function, scores keep their
// natural unit, because any smaller one would let the most negative float overflow.
#pragma once

#include "common/function/values.h"
#include "common/view.h"

namespace onchip {

struct ScoreKind {
  bool softcap = false;
  bool alibi = false;
  bool odd_scale = false;  // zero, negative or extreme: cannot serve as a gain
  bool dropout = false;
  bool mask = false;  // dense, or a function
  int bias = 0;       // its dtype, if there is one
  bool tree = false;  // a TreeMask
  function::Kind function = {};

  bool operator==(const ScoreKind&) const = default;

  // The score's derivative by q.k is not constant.
  [[nodiscard]] ONCHIP_CONSTEXPR bool nonlinear() const { return softcap || function.nonlinear; }
  // The score depends on where its row and key stand, so rows cannot be regrouped.
  [[nodiscard]] ONCHIP_CONSTEXPR bool positional() const { return alibi || function.positional; }
  // Scores are in their natural unit.
  [[nodiscard]] ONCHIP_CONSTEXPR bool natural() const { return bias != 0 || function.scores; }
  // A product of -inf stays -inf, so a mask may go first.
  [[nodiscard]] ONCHIP_CONSTEXPR bool keeps_hidden() const { return !softcap && !odd_scale && !natural(); }
  // The score is q.k itself, with the scale folded into the gain.
  [[nodiscard]] ONCHIP_CONSTEXPR bool folded() const { return keeps_hidden() && !positional(); }

  // What a thread of the forward pass needs beside its fragments.
  [[nodiscard]] ONCHIP_CONSTEXPR int registers() const {
    return max(alibi || dropout ? 64 : softcap || tree ? 52 : 32, function.registers) + (mask ? 12 : 0);
  }
};

struct ScoreParams {
  float inner = 1;  // multiplies q.k under a softcap or an odd scale
  float gain = 1;
  float slope_unit = 0;  // turns a slope into the unit of scores
  float outer = 1;       // multiplies the score before a function or a bias
  View slopes;
};

// From this the backward pass recomputes a row's P, as 2^(gain * (score - max) + shift). Most rows have max 0, and
// minus their base-2 LSE for a shift.
struct alignas(8) RowSoftmax {
  // From here on, an LSE is too coarse to recompute P from, so the row's softmax is run again.
  static constexpr float kHugeLse = 0x1p14F;

  float max, shift;

  static ONCHIP_CONSTEXPR RowSoftmax hidden() { return {0, kMinusInfinity}; }
  // A row without keys whose Q or dO is not finite. Loaders zero such rows, because P = 0 would not cancel a NaN.
  static ONCHIP_CONSTEXPR RowSoftmax spoilt() { return {1, kMinusInfinity}; }

  [[nodiscard]] ONCHIP_CONSTEXPR bool has_keys() const { return shift != kMinusInfinity; }
  [[nodiscard]] ONCHIP_CONSTEXPR bool is_spoilt() const { return max != 0 && !has_keys(); }
};

struct DropoutParams {
  u64 seed = 0;
  const u64* seed_pointer = nullptr;  // if set, replaces the seed
  u32 threshold = 0;
  float kept_scale = 1;

  [[nodiscard]] ONCHIP_INLINE u64 current_seed() const { return seed_pointer != nullptr ? *seed_pointer : seed; }
};

}  // namespace onchip
