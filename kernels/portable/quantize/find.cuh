// Finds the tokens that a CTA of the quantiser, or of the centres kernel, works on.
#pragma once

#include "portable/quantize/params.h"
#include "ptx/control.cuh"

namespace onchip {

// One head of a block of tokens. Queries are cut into blocks, and those numbered, just as keys are.
struct QuantizeTile {
  int slot = 0;
  int head = 0;
  int sequence = -1;                  // -1: none holds these tokens
  int origin = 0;                     // see Sequence
  int first_token = 0;                // counted from the origin
  int missing = kQuantizedBlockKeys;  // rows before the first that exists
  i64 first_in_batch = 0;             // the first token, counted through the whole batch

  template <bool kQueries>
  static ONCHIP_INLINE QuantizeTile find(const Sequences& batch, const QuantizeParams::Tensor& tensor, int number) {
    QuantizeTile tile{tensor.heads.floor(number), tensor.heads.remainder(number)};
    if (!batch.packed() && tile.slot == 0) return tile;
    const int index = batch.packed() ? holder<kQueries>(batch, tile.slot) : tensor.blocks.floor(tile.slot - 1);
    const Sequence run = as_keys<kQueries>(batch, index);
    const int block = tile.slot - static_cast<int>(QuantizedLayout::first_slot(run, batch.packed()));
    if (block >= QuantizedLayout::blocks(run.lengths.keys)) return tile;
    tile.sequence = index < batch.count ? index : -1;
    tile.origin = run.kv_origin;
    tile.first_token = QuantizedLayout::first_key(run.lengths.keys) + block * kQuantizedBlockKeys;
    tile.missing = max(-tile.first_token, 0);
    tile.first_in_batch = i64{run.kv_origin} * (batch.packed() ? 1 : run.lengths.keys) + tile.first_token;
    return tile;
  }

  // Its number among the blocks of all KV heads.
  ONCHIP_INLINE i64 block(const QuantizedLayout& layout) const { return head * layout.slots + slot; }
  ONCHIP_INLINE bool empty() const { return missing == kQuantizedBlockKeys; }

 private:
  // Indices -1 and `count` are the queries before and after all sequences.
  template <bool kQueries>
  static ONCHIP_INLINE Sequence as_keys(const Sequences& batch, int index) {
    const int piece = index < 0 ? batch.count : index < batch.count ? index : batch.count + 1;
    const Sequence s = batch.packed() ? batch.piece(piece) : batch.unpacked(index);
    return {index, 0, kQueries ? s.q_origin : s.kv_origin, {0, kQueries ? s.lengths.queries : s.lengths.keys}};
  }

  // The last run of a packed batch that begins at or before the slot.
  template <bool kQueries>
  static ONCHIP_INLINE int holder(const Sequences& batch, int slot) {
    int low = -1, high = batch.count + (kQueries ? 1 : 0);
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (QuantizedLayout::first_slot(as_keys<kQueries>(batch, middle), true) <= slot) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace onchip
