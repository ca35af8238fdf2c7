// The `indices` of sparse attention.
#pragma once

#include "common/sequences.h"
#include "common/view.h"

namespace onchip {

struct KeyLists {
  View indices;  // by origin: see Sequence. Its heads are KV heads.
  int top_k = 0;

  // -1 past the end of the list.
  [[nodiscard]] ONCHIP_INLINE int at(const Sequence& sequence, int token, int kv_head, int place) const {
    if (place >= top_k) return -1;
    return indices.as<const int>()[indices.offset(sequence.q_origin, token, kv_head) + place * indices.dim_stride];
  }
};

}  // namespace onchip
