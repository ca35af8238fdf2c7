// Combines the parts of the tiles that the MLA kernel cut. Each part has CTAs here, which take an equal share of its
// tile. So the work is spread evenly, whether a few tiles have many parts or many have two.
#pragma once

#include "portable/decode/partial_row.cuh"
#include "ptx/global.cuh"
#include "sm90/mla/params.h"

namespace onchip {

extern "C" __global__ void __launch_bounds__(32 * MlaCombineParams::kWarps, 2)
    onchip_mla_combine(const __grid_constant__ MlaCombineParams params) {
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

  // Latency bounds the time, so the more parts there are, the fewer lanes read each.
  int lanes = params.dim / (4 * kQuads);
  while (lanes > 1 && list.parts * lanes > 32 * Row::kAtOnce) lanes /= 2;
  const int slices = quotient(params.dim, 4 * kQuads * lanes), first_part = quotient(ptx::lane(), lanes);
  const int cta = list.own * work.worker_ctas.value() + work.worker_ctas.remainder(blockIdx.x);
  const int warps = list.parts * work.worker_ctas.value() * MlaCombineParams::kWarps;
  ptx::wait_for_previous_kernel();
  if (list.parts == 0) return;
#pragma unroll 1
  for (int item = cta * MlaCombineParams::kWarps + threadIdx.x / 32; item < list.rows.size() * slices; item += warps) {
    const int in_tile = quotient(item, slices), row = list.rows.begin + in_tile;
    const int column = 4 * ((item - in_tile * slices) * kQuads * lanes + (ptx::lane() & lanes - 1));
    Row sum;
    sum.add_parts(first_part, quotient(32, lanes), list.parts, [&](int part) {
      const i64 at = work.partial_row(list, part) + in_tile;
      Row found{partials.softmaxes[at]};
      const auto* quads = reinterpret_cast<const float4*>(partials.sums + at * params.dim + column);
      for (int quad = 0; quad < kQuads; ++quad) found.sums[quad] = quads[quad * lanes];
      return found;
    });
    sum.add_across(lanes);
    const int head = list.kv_head * work.group_heads.value() + work.group_heads.remainder(row);
    if (first_part == 0)
      write_row(params.results, sum, {list.q_origin, work.group_heads.floor(row), head}, column, 4 * lanes);
  }
}

}  // namespace onchip
