// Finds the tokens that a CTA of the quantiser works on.
#pragma once

#include "portable/quantize/params.h"
#include "ptx/control.cuh"

namespace onchip {

// One head of a block of keys.
struct QuantizeTile {
  int slot = 0;
  int head = 0;
  int sequence = -1;                  // -1: none holds these tokens
  int origin = 0;                     // see Sequence
  int first_token = 0;                // counted from the origin
  int missing = kQuantizedBlockKeys;  // rows before the first that exists

  static ONCHIP_INLINE QuantizeTile find(const QuantizeParams& params, int number) {
    const Sequences& batch = params.sequences;
    QuantizeTile tile{params.kv_heads.floor(number), params.kv_heads.remainder(number)};
    if (tile.slot == 0) return tile;
    const int index = batch.packed() ? holder(batch, tile.slot) : params.blocks.floor(tile.slot - 1);
    if (index < 0) return tile;
    const Sequence sequence = batch.at(index);
    const int block = tile.slot - static_cast<int>(QuantizedLayout::first_slot(sequence, batch.packed()));
    if (block >= QuantizedLayout::blocks(sequence.lengths.keys)) return tile;
    tile.sequence = index;
    tile.origin = sequence.kv_origin;
    tile.first_token = QuantizedLayout::first_key(sequence.lengths.keys) + block * kQuantizedBlockKeys;
    tile.missing = max(-tile.first_token, 0);
    return tile;
  }

  // Its number among the blocks of all KV heads.
  ONCHIP_INLINE i64 block(const QuantizedLayout& layout) const { return head * layout.slots + slot; }
  ONCHIP_INLINE bool empty() const { return missing == kQuantizedBlockKeys; }

 private:
  // The last sequence of a packed batch that begins at or before the slot, or -1.
  static ONCHIP_INLINE int holder(const Sequences& batch, int slot) {
    int low = -1, high = batch.count;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      (QuantizedLayout::first_slot(batch.piece(middle), true) <= slot ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace onchip
