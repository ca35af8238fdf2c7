// The orthogonal rotation that spreads a large channel of Q or K over the others before they are rounded to 8 bits. It
// flips some signs, then multiplies each run of rotation_width() channels by Sylvester's Hadamard matrix and by
// rotation_gain(). INT8 caches hold rotated keys and users may store them, so it must never change.
#pragma once

#include "common/portable.h"

namespace onchip::recipe {

ONCHIP_CONSTEXPR int rotation_width(int depth) { return depth & -depth; }

ONCHIP_CONSTEXPR float rotation_gain(int depth) {
  float gain = 1;
  int width = rotation_width(depth);
  for (; width >= 4; width /= 4) gain /= 2;
  return width == 2 ? gain * 0.70710678F : gain;
}

// The sign bits to flip in the two 16-bit numbers at channel 8 * octet + 2 * pair.
ONCHIP_CONSTEXPR u32 sign_flips(int octet, int pair) {
  u32 bits = static_cast<u32>(octet / 16 * 4 + pair + 1) * 0x9e3779b9U;
  bits = (bits ^ bits >> 15) * 0x85ebca6bU;
  return (bits ^ bits >> 13) << octet % 16 & 0x80008000U;
}

ONCHIP_CONSTEXPR bool flips_sign(int channel) {
  return (sign_flips(channel / 8, channel % 8 / 2) >> channel % 2 * 16 & 0x8000U) != 0;
}

}  // namespace onchip::recipe
