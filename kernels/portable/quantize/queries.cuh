// Rounds Q ahead of attention, for onchip_quantize. It follows the quantiser of K, whose centres it reads.
#pragma once

#include "common/query_rounding.cuh"
#include "portable/quantize/params.h"

namespace onchip {

inline constexpr QuantizeQueriesConfig kConfig = ONCHIP_CONFIG;

extern "C" __global__ void __launch_bounds__(4 * kConfig.kTokens, kConfig.depth <= 128 ? 7 : 4)
    onchip_quantize_queries(const __grid_constant__ QuantizeQueriesParams params) {
  const Sequences& all = params.sequences;
  const View& q = params.inputs.q;
  const int head = params.heads.remainder(blockIdx.x), run = params.heads.floor(blockIdx.x);
  const int batch = params.runs.floor(run), token = params.runs.remainder(run) * kConfig.kTokens + threadIdx.x / 4;
  const bool exists = token < all.tokens.queries;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  PackedRow<kConfig.depth> row;
  row.load(q.as<const u16>() + q.offset(batch, token, head), params.inputs.head_dim, exists);
  const int index = all.packed() ? all.holder_of(token) : batch;
  const Sequence sequence = index < 0 ? Sequence{} : all.at(index);
  RoundedQuery<kConfig.dtype, kConfig.type, kConfig.depth> rounded(row);
  if (params.inputs.shifts) {
    const int in_sequence = token - (all.packed() ? sequence.q_origin : 0);
    rounded.find_shift(params.inputs, {sequence, all.packed(), params.group.floor(head), in_sequence});
  }
  if (!exists) return;
  const i64 number = (i64{batch} * all.tokens.queries + token) * params.heads.value() + head;
  rounded.store(params.queries + number * kConfig.depth);
  if (threadIdx.x % 4 == 0) params.scales[number] = rounded.scale;
}

}  // namespace onchip
