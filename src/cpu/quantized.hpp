// Addresses in the operands of common/quantized.h.
#pragma once

#include "cpu/sequences.hpp"
#include "plan/quantized_layout.hpp"

namespace onchip::cpu {

class QuantizedOperands {
 public:
  QuantizedOperands(const Attention& problem, void* q, void* k, void* v)
      : layout_(plan::quantized_layout(problem)),
        packed_(problem.packed()),
        tokens_{problem.q_tokens, problem.kv_tokens},
        q_(static_cast<u8*>(q)),
        k_(static_cast<u8*>(k)),
        v_(static_cast<u8*>(v)) {}

  [[nodiscard]] const QuantizedLayout& layout() const { return layout_; }

  // Of one row.
  [[nodiscard]] TensorRows q_row(RowIndex index) const { return codes(q_ + q_number(index) * layout_.depth); }
  [[nodiscard]] QueryScale& q_scale(RowIndex index) const {
    return reinterpret_cast<QueryScale*>(q_ + layout_.q_scales_at())[q_number(index)];
  }
  [[nodiscard]] TensorRows k_row(RowIndex index) const {
    return codes(k_ +
                 ((i64{index.batch} * tokens_.keys + index.token) * layout_.kv_heads + index.head) * layout_.depth);
  }

  // Slots are numbered over all KV heads.
  struct Place {
    i64 slot = 0;
    int key = 0;  // within the block
  };

  [[nodiscard]] i64 empty_slot(int kv_head) const { return kv_head * layout_.slots; }
  [[nodiscard]] Place place_of(const Sequence& sequence, int kv_head, int key) const {
    const i64 first =
        layout_.first_slot({sequence.index, sequence.first_query, sequence.first_key, sequence.lengths}, packed_);
    const int from_first = key - layout_.first_key(sequence.lengths.keys);
    return {empty_slot(kv_head) + first + from_first / layout_.block_keys, from_first % layout_.block_keys};
  }

  [[nodiscard]] float& k_scale(i64 slot) const { return floats(k_ + layout_.k_scales_at())[slot]; }
  [[nodiscard]] float& v_exponent(i64 slot) const { return floats(v_ + layout_.v_exponents_at())[slot]; }
  [[nodiscard]] TensorRows v_row(Place place) const {
    return codes(v_ + place.slot * layout_.v_block_bytes() + layout_.in_v_block(place.key, 0),
                 layout_.in_v_block(0, 1));
  }

  [[nodiscard]] float* k_centres(int sequence, int kv_head) const {
    return floats(k_ + layout_.k_centres_at()) + (i64{sequence} * layout_.kv_heads + kv_head) * layout_.depth;
  }
  [[nodiscard]] float* v_centres(int sequence, int kv_head) const {
    return floats(v_ + layout_.v_centres_at()) + (i64{sequence} * layout_.kv_heads + kv_head) * layout_.v_columns;
  }

  static TensorRows codes(u8* first, int step = 1) { return {first, ONCHIP_FLOAT8_E4M3, 0, step}; }

 private:
  static float* floats(u8* bytes) { return reinterpret_cast<float*>(bytes); }
  [[nodiscard]] i64 q_number(RowIndex index) const {
    return (i64{index.batch} * tokens_.queries + index.token) * layout_.heads + index.head;
  }

  QuantizedLayout layout_;
  bool packed_;
  Lengths tokens_;
  u8 *q_, *k_, *v_;
};

// The forward pass of a problem that is fp8().
void forward_fp8(const Attention& problem, const TileOps& ops);

}  // namespace onchip::cpu
