// Addresses in a paged cache, whose lengths and page numbers have been checked.
#pragma once

#include "cpu/tensors.hpp"

namespace onchip::cpu {

inline RowIndex cache_index(const Pages& pages, int sequence, int key, int kv_head) {
  return {pages.entry(sequence, pages.size.floor(key)), pages.size.remainder(key), kv_head};
}

// `scale` is that of K or of V, and present.
inline float& cache_scale(const View& scale, bool dynamic, int sequence, RowIndex in_cache) {
  return float_at(scale, dynamic ? in_cache : RowIndex{sequence, 0, in_cache.head});
}

}  // namespace onchip::cpu
