// Combines the parts of the tiles that the MLA kernel cut. Each part has CTAs here, which take an equal share of its
// tile. So the work is spread evenly, whether a few tiles have many parts or many have two.
#pragma once

#include "portable/decode/partial_row.cuh"
#include "ptx/global.cuh"
#include "sm90/mla/params.h"

namespace onchip {

// A lane's share of a tile: some quads of one row, the first at this column.
struct Piece {
  int row, column;
};

// Two CTAs of four warps fit beside a narrow MLA kernel.
extern "C" __global__ void __maxnreg__(120) onchip_mla_combine(const __grid_constant__ MlaCombineParams params) {
  constexpr int kQuads = 4;  // with fewer, joining the softmaxes takes longer than moving the sums
  using Row = PartialRow<kQuads>;
  const MlaWork& work = params.work;
  const MlaPartials& partials = params.partials;
  ptx::let_next_kernel_start();
  ptx::forget_loads();
  const int number = work.worker_ctas.floor(blockIdx.x);
  const MlaPartList list = partials.lists != nullptr ? partials.lists[number] : work.fixed_list(number);
  // Idle CTAs make room at once for the next kernel. One must wait, so that what waits for this kernel has waited for
  // the previous one.
  if (list.parts == 0 && blockIdx.x > 0) return;

  // Latency bounds the time, so the more parts there are, the fewer lanes read each. With few, a warp takes whole rows.
  int lanes = 32;
  while (lanes > 1 && list.parts * lanes > 32 * Row::kAtOnce) lanes /= 2;
  const int row_pieces = params.dim / (4 * kQuads), row_lanes = min(lanes, row_pieces);
  const int pieces = list.rows.size() * row_pieces, cta_pieces = blockDim.x / 32 * lanes;
  const int cta = list.own * work.worker_ctas.value() + work.worker_ctas.remainder(blockIdx.x);
  ptx::wait_for_previous_kernel();
  if (list.parts == 0) return;
#pragma unroll 1
  for (int first = cta * cta_pieces + ptx::uniform(threadIdx.x / 32) * lanes; first < pieces;
       first += list.parts * work.worker_ctas.value() * cta_pieces) {
    // Worked out twice, since no register is left to hold it.
    const auto own_piece = [&] {
      const int piece = min(first + (ptx::lane_here() & lanes - 1), pieces - 1), in_row = piece & row_pieces - 1;
      return Piece{quotient(piece, row_pieces), 4 * ((in_row & -row_lanes) * kQuads + (in_row & row_lanes - 1))};
    };
    const Piece read = own_piece();
    Row sum;
    sum.add_parts(quotient(ptx::lane_here(), lanes), quotient(32, lanes), list.parts, [&](int part) {
      const i64 at = work.partial_row(list, part) + read.row;
      Row found{partials.softmaxes[at]};
      const auto* quads = reinterpret_cast<const float4*>(partials.sums + at * params.dim + read.column);
      for (int quad = 0; quad < kQuads; ++quad) found.sums[quad] = quads[quad * row_lanes];
      return found;
    });
    sum.add_across(lanes);
    const auto [in_tile, column] = own_piece();
    const int row = list.rows.begin + in_tile;
    const int head = list.kv_head * work.group_heads.value() + work.group_heads.remainder(row);
    if (ptx::lane_here() < min(lanes, pieces - first))
      write_row(params.results, sum, {list.q_origin, work.group_heads.floor(row), head}, column, 4 * row_lanes);
  }
}

}  // namespace onchip
