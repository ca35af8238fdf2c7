#pragma once

#include "common/portable.h"

namespace onchip {

// The stage and phase in a ring of buffers. Producer and consumer each keep their own, in registers.
template <int kStages>
class Cursor {
 public:
  ONCHIP_INLINE u32 stage() const { return count_ % kStages; }
  ONCHIP_INLINE u32 parity() const { return count_ / kStages % 2; }

  // By at most kStages steps.
  ONCHIP_INLINE Cursor before(u32 steps) const {
    Cursor earlier;
    earlier.count_ = (count_ + 2 * kStages - steps) % (2 * kStages);
    return earlier;
  }

  ONCHIP_INLINE void advance() {
    constexpr bool kWrapsByItself = (kStages & (kStages - 1)) == 0;
    if (++count_ == 2 * kStages && !kWrapsByItself) count_ = 0;
  }

 private:
  u32 count_ = 0;
};

}  // namespace onchip
