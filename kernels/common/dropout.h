// Which probabilities dropout keeps: a function of seed, sequence, query head, row and key alone, so that both passes
// on both backends drop the same elements however they tile the work. Rows and keys count from their sequence's start.
#pragma once

#include "common/portable.h"

namespace onchip {

// SplitMix64's output function, a bijection.
ONCHIP_CONSTEXPR u64 scramble_bits(u64 bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// The seed is scrambled first, or the next seed would repeat the next head.
ONCHIP_CONSTEXPR u64 dropout_head_key(u64 seed, u32 sequence, u32 head) {
  return scramble_bits(scramble_bits(seed + 0x9E3779B97F4A7C15ULL) + (static_cast<u64>(sequence) << 32 | head));
}

// With `start` alone, every row would be a shifted copy of every other.
struct DropoutRow {
  u32 start;
  u32 flips;
};

ONCHIP_CONSTEXPR DropoutRow dropout_row(u64 head_key, u32 row) {
  const u32 low = static_cast<u32>(head_key);
  const u32 high = static_cast<u32>(head_key >> 32);
  u32 bits = row * 0x9E3779B1U + low;
  bits = (bits ^ (bits >> 16)) * 0x7FEB352DU;
  const u32 start = (bits ^ (bits >> 15) ^ high) * 0x846CA68BU;
  return {start, (start ^ (start >> 16)) * 0xC2B2AE35U + low};
}

// One round is enough: the row's words are well mixed, and the comparison rests on the top bits of a product.
ONCHIP_CONSTEXPR bool dropout_keeps(DropoutRow row, u32 key, u32 threshold) {
  const u32 bits = key * 0x9E3779B1U + row.start;
  return (bits ^ (bits >> 16) ^ row.flips) * 0x85EBCA6BU >= threshold;
}

// A probability just under 1 may have been rounded to 1 on its way to float.
ONCHIP_CONSTEXPR u32 dropout_threshold(float share) {
  return share < 1 ? static_cast<u32>(share * 4294967296.0F) : 0xFFFFFFFFU;
}

}  // namespace onchip
