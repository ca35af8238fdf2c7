// Keeps K's mean out of dQ's error.
//
// Delta comes from a rounded output, so a row's dS does not quite add up to what it should, and dQ = dS K carries that
// error times K's mean. So where the keys of a head have a mean, the preprocess picks a centre c near it, and
//
//     dQ = dS (K - c) + (what dS should add up to) c.
//
// The backward kernel gets the first term from a centred copy of its keys. If it has no room for one, it adds up each
// row's dS instead, and the postprocess subtracts that times c.
#pragma once

#include "common/tile_shape.h"

namespace onchip {

struct KeyCentres {
  static constexpr int kGroupChannels = 16;

  u16* channels = nullptr;  // [sequence, kv_head, width], of K's type; null if the call is not corrected
  u32* flags = nullptr;     // likewise, a byte for each group of channels: whether any is not 0
  int dtype = 0;
  int kv_heads = 0;
  int width = 0;  // whole slabs

  [[nodiscard]] ONCHIP_CONSTEXPR int number(int sequence, int kv_head) const { return sequence * kv_heads + kv_head; }
  [[nodiscard]] ONCHIP_CONSTEXPR u16* of(int number) const { return channels + i64{number} * width; }

  template <int kSlabs>
  [[nodiscard]] ONCHIP_INLINE bool is_used(int number) const {
    u32 any = 0;
    for (int slab = 0; slab < kSlabs && channels != nullptr; ++slab) any |= flags[i64{number} * kSlabs + slab];
    return any != 0;
  }
};

}  // namespace onchip
