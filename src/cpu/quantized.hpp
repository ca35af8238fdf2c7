// Addresses in the operands of common/quantized.h.
#pragma once

#include "cpu/sequences.hpp"
#include "gpu/plan/common.hpp"

namespace onchip::cpu {

class QuantizedOperands {
 public:
  QuantizedOperands(const Attention& problem, void* q, void* k, void* v)
      : layout_(plan::quantized_layout(problem)),
        type_(problem.qk_type),
        packed_(problem.packed()),
        tokens_{problem.q_tokens, problem.kv_tokens},
        q_(static_cast<u8*>(q)),
        k_(static_cast<u8*>(k)),
        v_(static_cast<u8*>(v)) {}

  [[nodiscard]] const QuantizedLayout& layout() const { return layout_; }

  // Of one row.
  [[nodiscard]] TensorRows q_row(RowIndex index) const { return codes(q_ + q_number(index) * layout_.depth, type_); }
  [[nodiscard]] QueryScale& q_scale(RowIndex index) const {
    return reinterpret_cast<QueryScale*>(q_ + layout_.q_scales_at())[q_number(index)];
  }

  // Slots are numbered over all KV heads.
  struct Place {
    i64 slot = 0;
    int key = 0;  // within the block
  };

  [[nodiscard]] Place place_of(const Sequence& sequence, int kv_head, int key) const {
    const i64 first = QuantizedLayout::first_slot(
        {sequence.index, sequence.first_query, sequence.first_key, sequence.lengths}, packed_);
    const int from_first = key - QuantizedLayout::first_key(sequence.lengths.keys);
    return {kv_head * layout_.slots + first + from_first / kQuantizedBlockKeys, from_first % kQuantizedBlockKeys};
  }

  [[nodiscard]] TensorRows k_row(Place place) const {
    return codes(k_ + place.slot * layout_.k_block_bytes() + i64{place.key} * layout_.depth, type_);
  }
  // `term` is 0 or 1.
  [[nodiscard]] TensorRows centre_row(i64 slot, int centre, int term) const {
    return k_row({slot, kQuantizedBlockKeys + 2 * centre + term});
  }
  [[nodiscard]] KeyBlock& key_block(i64 slot) const {
    return reinterpret_cast<KeyBlock*>(k_ + layout_.key_blocks_at())[slot];
  }
  [[nodiscard]] KeyScale& key_scale(Place place) const { return key_block(place.slot).own[place_in_block(place.key)]; }

  // Rotated.
  [[nodiscard]] RowValues centre_of(i64 slot, int centre, const TileOps& ops) const;

  [[nodiscard]] ValueBlock& value_block(i64 slot, bool centred) const {
    return reinterpret_cast<ValueBlock*>(v_ + layout_.value_blocks_at(centred))[slot];
  }
  // Of its first channel. See in_v_block() for the others.
  [[nodiscard]] u8* v_row(Place place, bool centred) const {
    return v_ + layout_.values_at(centred) + place.slot * layout_.v_block_bytes() +
           QuantizedLayout::in_v_block(place.key, 0);
  }
  [[nodiscard]] float* v_centres(int sequence, int kv_head) const {
    return reinterpret_cast<float*>(v_ + layout_.v_centres_at()) +
           (i64{sequence} * layout_.kv_heads + kv_head) * layout_.v_columns;
  }

  static TensorRows codes(u8* first, int type) { return {first, type, 0, 1}; }

 private:
  [[nodiscard]] i64 q_number(RowIndex index) const {
    return (i64{index.batch} * tokens_.queries + index.token) * layout_.heads + index.head;
  }

  QuantizedLayout layout_;
  int type_;  // of Q and K
  bool packed_;
  Lengths tokens_;
  u8 *q_, *k_, *v_;
};

// The row times `gain`, as 8 bits of that type hold it.
RowValues rounded_row(const float* row, int dim, float gain, int type, const TileOps& ops);
// The squared error of that, in the units of the row.
double rounding_error(const float* row, int dim, float gain, int type, const TileOps& ops);

// The forward pass of a problem in 8 bits. It rounds the operands, but not P.
void forward_in_eight_bits(const Attention& problem, const TileOps& ops);

}  // namespace onchip::cpu
