// The layout of the block-scaled 8-bit operands, for whatever writes or reads them on either backend.
//
// With R the rotation, c a centre of the key's block, and d the centre of V (or 0):
//   R q   = row.scale * stored + rounding error
//   R k   = key scale * stored + c
//   v - d = 2^exponent * stored
// A row's shift is its rounding error times the c of the key at its own position.
//
// Nothing about a key depends on tokens outside its block, other than d, which only calls without a mask use. So a row
// is untouched by blocks that it does not see.
#pragma once

#include "common/sequences.h"
#include "common/view.h"

namespace onchip {

// What a forward kernel that multiplies Q and K in 8 bits is given.
struct EightBits {
  enum Source : u8 {
    kQuantized,      // the three operands
    kRoundsQueries,  // those of K and V, and Q in 16 bits
    kDescaled,       // that of V, and plain E4M3 tensors of Q and K
  };

  int type = 0;  // of Q and K: kE4M3 or kInt8, or 0 in a 16-bit kernel
  Source source = kQuantized;

  bool operator==(const EightBits&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR bool present() const { return type != 0; }
  [[nodiscard]] ONCHIP_CONSTEXPR bool has_centres() const { return present() && source != kDescaled; }
};

struct alignas(8) QueryScale {
  float scale, shift;
};

// Within these bounds a product of two scales and a gain is a normal float, and so is P times 2^exponent.
inline constexpr float kLeastQuantizedScale = 0x1p-40F;
inline constexpr int kLeastValueExponent = -40;
inline constexpr int kMostValueExponent = 60;

// A warp's 16 rows vote together, so a row's bits can depend on tokens up to 15 + 95 positions past its keys.
inline constexpr int kQuantizedBlockKeys = 96;

// A block of K ends in its centres, each a row of 8 bits plus a second that holds the rest. They go through Q K^T like
// keys, which leaves lane i of a quad with the product of centre i.
enum Centre : int { kMeanKey, kFirstKey, kLastKey, kNoCentre, kCentres };
inline constexpr int kQuantizedBlockRows = kQuantizedBlockKeys + 2 * kCentres;

// What the numbers of a centre's second row are worth, beside those of its first.
ONCHIP_CONSTEXPR float rest_unit(int type) { return type == kInt8 ? 0x1p-7F : 1; }

// Where a block lists what belongs to one key: each lane of a quad finds its 24 keys side by side.
ONCHIP_CONSTEXPR int place_in_block(int key) { return key % 8 / 2 * (kQuantizedBlockKeys / 4) + key / 8 * 2 + key % 2; }

// A key's scale. Its four lowest bits name two centres: the key's own, and that for the shift of the query at its
// position.
struct KeyScale {
  u32 bits;

  static ONCHIP_CONSTEXPR KeyScale of(int centre, int query_centre) {
    return {static_cast<u32>(centre | query_centre << 2)};
  }
  [[nodiscard]] ONCHIP_CONSTEXPR KeyScale with(float scale) const {
    return {(__builtin_bit_cast(u32, scale) & ~15U) | (bits & 15)};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR float scale() const { return __builtin_bit_cast(float, bits); }
  [[nodiscard]] ONCHIP_CONSTEXPR int centre() const { return static_cast<int>(bits & 3); }
  [[nodiscard]] ONCHIP_CONSTEXPR int query_centre() const { return static_cast<int>(bits >> 2 & 3); }
};

// The longest key of a group, which V's scale is fitted to. One that does not stand out has a weight of 0.
inline constexpr int kKeysInGroup = 32;
inline constexpr int kKeyGroups = kQuantizedBlockKeys / kKeysInGroup;
struct LongKey {
  u8 key, weight;
};

// The keys of most blocks share one scale and one centre. In an uneven block each has its own, or keys that a row does
// not see could spoil those that it does. Attention takes longer over such a block.
struct alignas(16) KeyBlock {
  float centre_scales[kCentres];
  float scale;  // 0 if uneven
  int mixed;    // whether its centres differ, which makes it uneven
  LongKey long_keys[kKeyGroups];
  alignas(16) KeyScale own[kQuantizedBlockKeys];
};

struct alignas(16) ValueBlock {
  float exponent;  // a whole number, plus the phase if the values are fitted
  int uneven;
  // BF16: how far each key's exponent lies above that. NaN for a value that is not finite, whose numbers are zeros.
  alignas(16) u16 lifts[kQuantizedBlockKeys];
};

// Blocks are counted back from the end of their sequence as the forward kernel's are, so the first may begin with keys
// that do not exist. In V those are zeros. Each block of a KV head has a slot. Slot 0 is an empty block, for tiles that
// see no key; slots that no block takes are never read.
//
// Every array starts on a multiple of 256 bytes, and channels past a head's dim are zeros.
struct QuantizedLayout {
  int sequences = 0;
  int heads = 0;
  int kv_heads = 0;
  int depth = 0;      // of Q and K, rounded up to 32
  int v_columns = 0;  // rounded up to 16
  // V is kept as it is for calls with a mask, less its centre for the others, or both if the calls are not known yet.
  bool plain_values = false;
  bool centred_values = false;
  // For mma.sync, which multiplies P and V in 16 bits: V has one form, of BF16 rows, and every key has its own scale.
  bool for_mma_sync = false;
  bool fits_values = false;  // to the long keys
  i64 q_rows = 0;            // tokens of the whole batch, times heads
  i64 slots = 0;             // of one KV head

  // Q: 8 bits [tokens, heads, depth], then QueryScale [tokens, heads]. Rows outside every sequence are written too.
  [[nodiscard]] ONCHIP_CONSTEXPR i64 q_scales_at() const { return aligned(q_rows * depth); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 q_bytes() const { return q_scales_at() + aligned(q_rows * 8); }

  // K: 8 bits [kv_heads, slots, kQuantizedBlockRows, depth], then KeyBlock [kv_heads, slots].
  [[nodiscard]] ONCHIP_CONSTEXPR int k_block_bytes() const { return kQuantizedBlockRows * depth; }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 key_blocks_at() const { return per_slot(k_block_bytes()); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 k_bytes() const { return key_blocks_at() + per_slot(sizeof(KeyBlock)); }

  // V, in each form: E4M3 [kv_heads, slots, v_block_bytes], then ValueBlock [kv_heads, slots]. After the forms come
  // float centres [sequences, kv_heads, v_columns].
  [[nodiscard]] ONCHIP_CONSTEXPR int v_block_bytes() const {
    return kQuantizedBlockKeys * v_columns * (for_mma_sync ? 2 : 1);
  }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 values_at(bool centred) const {
    return centred && plain_values ? form_bytes() : 0;
  }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 value_blocks_at(bool centred) const {
    return values_at(centred) + per_slot(v_block_bytes());
  }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 v_centres_at() const { return values_at(centred_values) + form_bytes(); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 v_bytes() const {
    return v_centres_at() + aligned(i64{sequences} * kv_heads * v_columns * 4);
  }

  // A block of V is as the tensor cores read it from shared memory: 16 keys of one channel make a 16-byte row, and 8
  // such rows a matrix. The keys are in the order in which a quad of lanes holds P, so that P needs no shuffle.
  static ONCHIP_CONSTEXPR int in_v_block(int key, int channel) {
    return channel / 8 * 8 * kQuantizedBlockKeys + key / 16 * 128 + channel % 8 * 16 + key % 8 / 2 * 4 +
           key % 16 / 8 * 2 + key % 2;
  }

  static ONCHIP_CONSTEXPR int blocks(int keys) { return ceil_div(keys, int{kQuantizedBlockKeys}); }

  // Where a sequence's first block begins: at key 0 or before it.
  static ONCHIP_CONSTEXPR int first_key(int keys) { return keys - blocks(keys) * kQuantizedBlockKeys; }

  // Each sequence of a packed batch may begin a partial block, so each is given one slot to spare.
  static ONCHIP_CONSTEXPR i64 first_slot(const Sequence& sequence, bool packed) {
    return 1 + (packed ? sequence.kv_origin / kQuantizedBlockKeys + sequence.index
                       : i64{sequence.index} * blocks(sequence.lengths.keys));
  }

  static ONCHIP_CONSTEXPR i64 slots_for(const Sequences& batch) {
    return 1 + (batch.packed() ? batch.tokens.keys / kQuantizedBlockKeys + batch.count
                               : i64{batch.count} * blocks(batch.tokens.keys));
  }

 private:
  static ONCHIP_CONSTEXPR i64 aligned(i64 bytes) { return round_up<i64>(bytes, 256); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 per_slot(i64 bytes) const { return aligned(kv_heads * slots * bytes); }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 form_bytes() const {
    return per_slot(v_block_bytes()) + per_slot(sizeof(ValueBlock));
  }
};

// The operands as a kernel reads them.
struct QuantizedInputs {
  View q;         // in 16 bits if the kernel rounds it, and else as pairs of 8-bit numbers
  View q_scales;  // of QueryScale
  const u8* keys = nullptr;
  const KeyBlock* key_blocks = nullptr;
  const char* values = nullptr;
  const ValueBlock* value_blocks = nullptr;
  const float* v_centres = nullptr;  // null if the values are not centred
  int head_dim = 0;
  int kv_heads = 0;
  u32 slots = 0;
  bool shifts = false;  // whether the rows' shifts count

  // The number of the block that holds a key, among those of all KV heads. Before its first, this is the empty block.
  [[nodiscard]] ONCHIP_CONSTEXPR u32 block_of(const Sequence& sequence, bool packed, int kv_head, int key) const {
    const int keys_before = key - QuantizedLayout::first_key(sequence.lengths.keys);
    if (keys_before < 0) return 0;
    return kv_head * slots + static_cast<u32>(QuantizedLayout::first_slot(sequence, packed)) +
           static_cast<u32>(keys_before) / kQuantizedBlockKeys;
  }
};

}  // namespace onchip
