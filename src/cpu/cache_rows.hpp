// Reads and writes the rows of a paged cache, in any of its formats.
#pragma once

#include "cpu/tensors.hpp"

namespace onchip::cpu {

// Either K or V.
struct CacheRows {
  static CacheRows of_keys(const View& k, const CacheScales& scales, const TokenFormat& format, int dim) {
    return {k,
            dim - format.rope_dim,
            scales.k,
            scales.dynamic,
            format.k_blocks,
            format.k_rope,
            format.rope_dim,
            format.k_offset,
            k.dtype == kInt8};
  }
  static CacheRows of_values(const View& v, const CacheScales& scales, const TokenFormat& format, int dim) {
    return {v, dim, scales.v, scales.dynamic, format.v_blocks, {}, 0, {}, false};
  }

  // The rows are all of one page.
  void load(const TileOps& ops, int sequence, RowIndex first, int count, Matrix to) const;
  // It overwrites `row`.
  void store(const TileOps& ops, int sequence, RowIndex index, float* row) const;

  View cache;
  int dim;  // of `cache`
  View scale;
  bool dynamic;
  CacheBlockScales blocks;
  View rope;
  int rope_dim;
  View key_offset;
  bool rotated;
};

}  // namespace onchip::cpu
