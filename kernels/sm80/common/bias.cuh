#pragma once

#include "common/bias_tile.cuh"
#include "common/forward_work.h"
#include "sm80/common/tile.cuh"

namespace onchip::sm80 {

// The whole CTA calls this. row_of(i) gives the token and head of the tile's row i, with a negative token for none.
template <int kThreads, typename BlockBias, typename RowOf>
ONCHIP_INLINE void load_bias(BlockBias& tile, const AlignedBias& bias, int sequence, int first_key, RowOf row_of) {
  const int first = bias.columns.of(first_key);
  tile.template share_rows<kThreads>([&](auto piece) {
    const Row row = row_of(piece.row);
    const SourceRow from{bias.view.as<const u16>() + bias.view.offset(sequence, row.token, row.head) + first,
                         row.token >= 0};
    tile.template copy_pieces<true>(piece, from, {-first, bias.width - first});
  });
}

}  // namespace onchip::sm80
