// Combines the decode kernel's parts, and those of a shared prefix. A warp takes some columns of a row, and reads many
// parts at once, because one long sequence has a part from every worker and latency bounds the time.
#pragma once

#include "portable/decode/paged_check.cuh"
#include "portable/decode/partial_row.cuh"
#include "ptx/control.cuh"
#include "ptx/global.cuh"

namespace onchip {

// The host keeps the grid to one wave that leaves room for the next decode kernel, which can then start early.
extern "C" __global__ void __launch_bounds__(32 * DecodeCombineParams::kWarps, DecodeCombineParams::kMostCtas)
    onchip_decode_combine(const __grid_constant__ DecodeCombineParams params) {
  ptx::let_next_kernel_start();
  if (blockIdx.x >= params.combining_ctas) {
    ptx::forget_loads();
    return check_sequence(params, blockIdx.x - params.combining_ctas);
  }
  const DecodeWork& work = params.work;
  const int warp = blockIdx.x * DecodeCombineParams::kWarps + threadIdx.x / 32;
  const int row_warp = params.slices.floor(warp);
  const int sequence_head = params.row_warps.floor(row_warp);
  const int kv_head = params.kv_heads.remainder(sequence_head), index = params.kv_heads.floor(sequence_head);
  const int lanes = params.part_lanes;
  const int column = 4 * (params.slices.remainder(warp) * lanes + (ptx::lane() & lanes - 1));
  const int read_column = column < params.dim ? column : 0;
  const int first_part = quotient(ptx::lane(), lanes), part_stride = quotient(32, lanes);

  if (index >= work.sequences.count) return;
  ptx::forget_loads();
  const PartList list = params.parts.lists[index * work.sets + work.worker_heads.floor(kv_head)];
  const SharedPrefix prefix = work.prefixes != nullptr ? work.prefixes[index] : SharedPrefix{};
  const int rows = list.queries * work.group_heads.value();
  const float empty_total = work.sequences.is_sound(index) ? 0 : kNaN;

  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int row = params.row_warps.remainder(row_warp); row < rows; row += params.row_warps.value()) {
    const int token = work.group_heads.floor(row);
    const int head = kv_head * work.group_heads.value() + work.group_heads.remainder(row);
    PartialRow<1> sum{{kMinusInfinity, empty_total}};
    const i64 first = work.part_row(list.first_slot, kv_head, row);
    const int slot_rows = work.worker_heads.value() * work.head_rows();
    sum.add_parts(first_part, part_stride, list.parts, [&](int part) {
      const i64 at = first + i64{part} * slot_rows;
      const float* sums = params.parts.sums + at * params.columns + read_column;
      return PartialRow<1>{params.parts.softmaxes[at], {*reinterpret_cast<const float4*>(sums)}};
    });
    sum.add_parts(first_part, part_stride, prefix.keys > 0 ? params.prefix_splits : 0, [&](int split) {
      const i64 at = split * params.prefix_rows + i64{prefix.first_token + token} * params.heads + head;
      const float lse = params.prefix_lses[at];
      return PartialRow<1>{{lse * kLog2e, lse == kMinusInfinity ? 0.F : 1.F},
                           {*reinterpret_cast<const float4*>(params.prefix_outs + at * params.dim + read_column)}};
    });
    sum.add_across(lanes);
    if (first_part == 0 && column < params.dim) write_row(params, sum, {list.q_origin, token, head}, column);
  }
}

}  // namespace onchip
