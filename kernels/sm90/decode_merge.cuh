// Joins the decode kernel's parts, and those of a shared prefix. A warp takes some columns of a row, and reads many
// parts at once: one long sequence has a part from every crew, and its time here is all latency.
#pragma once

#include "common/element.cuh"
#include "common/sink.cuh"
#include "ptx/control.cuh"
#include "sm90/decode_params.h"

namespace onchip {

struct PartialRow {
  PartWeight weight = {ptx::minus_infinity(), 0};
  float4 sums = {};

  ONCHIP_INLINE void add(const PartialRow& other) {
    if (other.weight.total == 0) return;  // then its sums may be anything
    const float offset = fmaxf(weight.offset, other.weight.offset);
    const float own = ptx::exp2(weight.offset - offset), others = ptx::exp2(other.weight.offset - offset);
    const auto mix = [&](float a, float b) { return fmaf(a, own, b * others); };
    weight = {offset, mix(weight.total, other.weight.total)};
    sums = {mix(sums.x, other.sums.x), mix(sums.y, other.sums.y), mix(sums.z, other.sums.z), mix(sums.w, other.sums.w)};
  }

  // Takes every `stride`-th part from `first` on.
  template <typename Read>
  ONCHIP_INLINE void add_parts(int first, int stride, int parts, Read read) {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (; first < parts; first += kAtOnce * stride) {
      PartialRow batch[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * stride < parts) batch[i] = read(first + i * stride);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) add(batch[i]);
    }
  }

  ONCHIP_INLINE PartialRow of_lane_xor(int mask) const {
    const auto get = [&](float x) { return __shfl_xor_sync(ptx::kAllLanes, x, mask); };
    return {{get(weight.offset), get(weight.total)}, {get(sums.x), get(sums.y), get(sums.z), get(sums.w)}};
  }
};

ONCHIP_INLINE void write_row(const DecodeMergeParams& params, const PartialRow& row, RowIndex at, int column) {
  float total = row.weight.total;
  float lse = row.weight.offset + ptx::log2(total);
  if (params.sinks.present()) {
    add_sink(params.sinks.as<const float>()[at.head * params.sinks.head_stride] * kLog2e, row.weight.offset, lse,
             total);
  }
  if (column == 0 && params.lse.present()) params.lse.as<float>()[at.in(params.lse)] = lse * kLn2;
  const float factor = row.weight.total == 0 ? 0 : ptx::reciprocal(total);
  const Elements<4> out{{row.sums.x * factor, row.sums.y * factor, row.sums.z * factor, row.sums.w * factor}};
  if (params.aligned_out) return out.write(params.out, at.in(params.out, column));
#pragma unroll
  for (int i = 0; i < 4; ++i) Elements<1>{{out.x[i]}}.write(params.out, at.in(params.out, column + i));
}

extern "C" __global__ void __launch_bounds__(32 * DecodeMergeParams::kWarps)
    onchip_decode_merge(const __grid_constant__ DecodeMergeParams params) {
  ptx::let_next_kernel_start();
  const DecodeWork& work = params.work;
  const int warp = blockIdx.x * DecodeMergeParams::kWarps + threadIdx.x / 32;
  const int row = params.slices.floor(warp);
  const int head = params.heads.remainder(row);
  const int token = params.queries.remainder(params.heads.floor(row));
  const int index = params.queries.floor(params.heads.floor(row));
  const int kv_head = work.group_heads.floor(head);
  const int in_team = token * work.group_heads.value() + work.group_heads.remainder(head);
  const int lanes = params.part_lanes;
  const int column = 4 * (params.slices.remainder(warp) * lanes + (ptx::lane() & lanes - 1));
  const int read_column = column < params.dim ? column : 0;
  const int first_part = quotient(ptx::lane(), lanes), part_stride = quotient(32, lanes);

  ptx::wait_for_previous_kernel();
  if (index >= work.sequences.count) return;
  const PartList list = params.parts.lists[index * work.sets + work.crew_heads.floor(kv_head)];
  const SharedPrefix prefix = work.prefixes != nullptr ? work.prefixes[index] : SharedPrefix{};
  const Sequence sequence = work.sequences.at(index);
  if (!work.takes(sequence.lengths) || token >= sequence.lengths.queries) return;

  PartialRow sum;
  sum.add_parts(first_part, part_stride, list.parts, [&](int part) {
    const i64 at = work.part_row(list.first_slot + part, kv_head, in_team);
    const float* sums = params.parts.sums + at * params.columns + read_column;
    return PartialRow{params.parts.weights[at], *reinterpret_cast<const float4*>(sums)};
  });
  sum.add_parts(first_part, part_stride, prefix.keys > 0 ? params.prefix_splits : 0, [&](int split) {
    const i64 at = split * params.prefix_rows + i64{prefix.first_token + token} * params.heads.value() + head;
    const float lse = params.prefix_lses[at];
    return PartialRow{{lse * kLog2e, lse == ptx::minus_infinity() ? 0.F : 1.F},
                      *reinterpret_cast<const float4*>(params.prefix_outs + at * params.dim + read_column)};
  });
#pragma unroll 1
  for (int mask = lanes; mask < 32; mask *= 2) {
    const PartialRow other = sum.of_lane_xor(mask);
    sum.add(other);
  }
  if (first_part == 0 && column < params.dim) write_row(params, sum, {sequence.q_origin, token, head}, column);
}

}  // namespace onchip
