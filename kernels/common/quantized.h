// The layout of the block-scaled FP8 operands, for whatever writes or reads them on either backend.
//
// With R the rotation, and c and d the centres of a sequence's KV head:
//   R q       = row.scale * stored        row.shift = q . c
//   R (k - c) = block scale * stored      so q . k = row.scale * block scale * (stored q . stored k) + row.shift
//   v - d     = 2^exponent * stored
#pragma once

#include "common/sequences.h"

namespace onchip {

struct alignas(8) QueryScale {
  float scale, shift;
};

// Within these bounds a product of two scales and a gain is a normal float, and so is a weight times 2^exponent.
inline constexpr float kLeastQuantizedScale = 0x1p-40F;
inline constexpr int kLeastValueExponent = -40;
inline constexpr int kMostValueExponent = 60;

// Keys share scales in blocks, which are counted back from the end of their sequence as the forward kernel's are, so
// the first may begin with keys that do not exist. In V those are zeros. Each block of a KV head has a slot. Slot 0 is
// an empty block with scale 1 and exponent 0, for tiles that see no key; slots that no block takes are never read.
//
// Every array starts on a multiple of 256 bytes, and channels past a head's dim are zeros.
struct QuantizedLayout {
  int sequences = 0;
  int heads = 0;
  int kv_heads = 0;
  int depth = 0;       // of Q and K, rounded up to 32
  int v_columns = 0;   // rounded up to 16
  int block_keys = 0;  // a multiple of 32
  i64 q_rows = 0;      // tokens of the whole batch, times heads
  i64 k_rows = 0;
  i64 slots = 0;  // of one KV head

  // Q: E4M3 [tokens, heads, depth], then QueryScale [tokens, heads]. Rows outside every sequence are written too.
  [[nodiscard]] ONCHIP_CONSTEXPR i64 q_scales_at() const { return aligned(q_rows * depth); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 q_bytes() const { return q_scales_at() + aligned(q_rows * 8); }

  // K: E4M3 [tokens, kv_heads, depth], float scales [kv_heads, slots], float R c [sequences, kv_heads, depth].
  [[nodiscard]] ONCHIP_CONSTEXPR i64 k_scales_at() const { return aligned(k_rows * depth); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 k_centres_at() const { return k_scales_at() + per_slot_bytes(); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 k_bytes() const { return k_centres_at() + centres_bytes(depth); }

  // V: E4M3 [kv_heads, slots, v_block_bytes], float exponents [kv_heads, slots], which are whole numbers, and float
  // centres [sequences, kv_heads, v_columns].
  [[nodiscard]] ONCHIP_CONSTEXPR int v_block_bytes() const { return block_keys * v_columns; }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 v_exponents_at() const { return aligned(kv_heads * slots * v_block_bytes()); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 v_centres_at() const { return v_exponents_at() + per_slot_bytes(); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 v_bytes() const { return v_centres_at() + centres_bytes(v_columns); }

  // A block of V is as the tensor cores read it from shared memory: 16 keys of one channel make a 16-byte row. They
  // are in the order in which a quad of lanes holds their weights, so that those need no shuffle.
  [[nodiscard]] ONCHIP_CONSTEXPR int in_v_block(int key, int channel) const {
    return (key / 16 * v_columns + channel) * 16 + key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int blocks(int keys) const { return ceil_div(keys, block_keys); }

  // Where a sequence's first block begins: at key 0 or before it.
  [[nodiscard]] ONCHIP_CONSTEXPR int first_key(int keys) const { return keys - blocks(keys) * block_keys; }

  // Each sequence of a packed batch may begin a partial block, so each is given one slot to spare.
  [[nodiscard]] ONCHIP_CONSTEXPR i64 first_slot(const Sequence& sequence, bool packed) const {
    return 1 + (packed ? sequence.kv_origin / block_keys + sequence.index
                       : i64{sequence.index} * blocks(sequence.lengths.keys));
  }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 slots_for(const Sequences& batch) const {
    return 1 + (batch.packed() ? batch.tokens.keys / block_keys + batch.count
                               : i64{batch.count} * blocks(batch.tokens.keys));
  }

 private:
  static ONCHIP_CONSTEXPR i64 aligned(i64 bytes) { return round_up<i64>(bytes, 256); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 per_slot_bytes() const { return aligned(kv_heads * slots * 4); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 centres_bytes(int dim) const {
    return aligned(i64{sequences} * kv_heads * dim * 4);
  }
};

}  // namespace onchip
