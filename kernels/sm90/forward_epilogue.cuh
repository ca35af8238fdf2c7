// Normalises a finished forward tile and writes its output and LSE.
#pragma once

#include "common/sink.cuh"
#include "sm90/forward_rows.cuh"

namespace onchip {

// The weights of a thread's two rows add up to total * 2^offset.
struct RowSums {
  float total[2];
  float offset[2];
};

ONCHIP_INLINE void finish_tile(ForwardShared& shared, const ForwardParams& params, TilePlace place, int warp,
                               float (&out)[kColumns / 2], const RowSums& sums) {
  const Destination to = shared.destinations[place.stage()];
  const WarpRows rows{params, shared.tiles.slot(place), 16 * warp};
  float total[2], lse[2], factors[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    total[r] = sums.total[r];
    lse[r] = sums.offset[r] + ptx::log2(total[r]);
  }
  if (params.sinks.present() && rows.tile.split == 0) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sink = params.sinks.as<const float>()[rows.own_row(r).head * params.sinks.head_stride];
      add_sink(sink * kLog2e, sums.offset[r], lse[r], total[r]);
    }
  }
  if (params.lse.present()) {
    // Two lanes of each quad write one row each.
    const int lane = ptx::lane_here();
    const int row = rows.first + lane / 4 + lane % 2 * 8;
    if (lane % 4 < 2 && to.rows.contains(row)) {
      ptx::put_floats(to.lse + shared.row_offsets[row].lse, false, (lane % 2 == 0 ? lse[0] : lse[1]) * kLn2);
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    factors[r] = sums.total[r] == 0 ? 0 : ptx::reciprocal(total[r]);
    if constexpr (kConfig.score.dropout) factors[r] *= params.dropout.kept_scale;
  }
  // A row without keys is zero whatever V holds, so it cannot be left to a factor of 0.
  if (__any_sync(ptx::kAllLanes, sums.total[0] == 0 || sums.total[1] == 0)) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) out[i] = sums.total[fragment::half(i)] == 0 ? 0 : out[i];
  }
  store_rows<kDtype, kConfig.v_dim, kConfig.aligned_out>(
      out, factors, params.out, false, shared.staging[warp][0], [&](int in_warp) {
        const int row = rows.first + in_warp;
        return RowPlace{to.out + shared.row_offsets[row].out, to.rows.contains(row)};
      });
}

}  // namespace onchip
