// Normalises a finished forward tile and writes its output and LSE.
#pragma once

#include "common/normalise.cuh"
#include "sm90/forward/shared.cuh"

namespace onchip {

ONCHIP_INLINE auto lse_address(ForwardShared& shared, const Destination& to) {
  return [&](int row) { return to.lse + shared.row_offsets[row].lse; };
}

ONCHIP_INLINE void store_output(ForwardShared& shared, const WarpRows& rows, const Destination& to, int warp,
                                Output& out, const float (&factors)[2]) {
  store_rows<kDtype, kConfig.v_dim, kConfig.aligned_out>(
      out, factors, rows.params.out, false, shared.staging[warp][0], [&](int in_warp) {
        const int row = rows.first + in_warp;
        return RowPlace{to.out + shared.row_offsets[row].out, to.rows.contains(row)};
      });
}

ONCHIP_INLINE void finish_tile(ForwardShared& shared, const ForwardParams& params, TilePlace place, int warp,
                               Output& out, const RowSums& sums) {
  const Destination to = shared.destinations[place.stage()];
  const WarpRows rows{params, shared.tiles.slot(place), 16 * warp};
  float factors[2];
  normalise(rows, sums, out, factors, to.rows, lse_address(shared, to));
  store_output(shared, rows, to, warp, out, factors);
}

}  // namespace onchip
