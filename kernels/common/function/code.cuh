// What the code that is generated for score and mask functions defines. See src/gpu/function.
#pragma once

#include "common/function/values.h"
#include "common/mask_layout.h"
#include "common/sequences.h"

namespace onchip {

struct Score {
  float value;
  float derivative;  // by the scaled q.k
};

namespace function {

#if defined(ONCHIP_SCORE_FUNCTION) || defined(ONCHIP_MASK_FUNCTION)
struct Values;
#else
struct Values {};
#endif

// The offsets are constants, so what is linear in the row and the key is computed once for a fragment.
struct Site {
  int batch, head, row, key;
  int first_position;  // of row 0
  int row_offset = 0;
  int key_offset = 0;

  static ONCHIP_INLINE Site of(const Sequence& sequence, int head, int row, int key) {
    return {sequence.index, head, row, key, sequence.lengths.position(0)};
  }
};

struct Box {
  Interval batch, head, row, position, key;
};

struct Terms {
  float reals[kHeadTerms];
};

ONCHIP_INLINE Terms head_terms(const Values& values, const Site& at);
// `input` times ScoreParams::outer is the function's first argument.
ONCHIP_INLINE Score score(const Values& values, const Site& at, const Terms& terms, float input);
// The score's derivative by a load, and the row-major place of what that reads, or -1 outside its tensor.
template <int kNode>
ONCHIP_INLINE float derivative_by(const Values& values, const Site& at, const Terms& terms, float input);
template <int kNode>
ONCHIP_INLINE i64 place_of(const Values& values, const Site& at, const Terms& terms, float input);

ONCHIP_INLINE bool keeps(const Values& values, const Site& at);
ONCHIP_INLINE Interval bounds_of_keeps(const Values& values, const Box& box);

#ifndef ONCHIP_SCORE_FUNCTION
ONCHIP_INLINE Terms head_terms(const Values&, const Site&) { return {}; }
ONCHIP_INLINE Score score(const Values&, const Site&, const Terms&, float input) { return {input, 1}; }
#endif

#ifndef ONCHIP_MASK_FUNCTION
ONCHIP_INLINE bool keeps(const Values&, const Site&) { return true; }
ONCHIP_INLINE Interval bounds_of_keeps(const Values&, const Box&) { return {1, 1}; }
#endif

}  // namespace function
}  // namespace onchip
