// Scales the sums of dQ, gives back what centring the keys took from them, and rounds them.
#pragma once

#include "portable/backward/true_sum.cuh"
#include "ptx/control.cuh"
#include "sm80/backward/params.h"

namespace onchip::sm80 {

inline constexpr RoundQueriesConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kColumns = RoundQueriesParams::kColumns;

// See KeyCentres.
ONCHIP_INLINE void add_centre(Elements<kColumns>& d_q, const RoundQueriesParams& params, RowIndex at, int column) {
  const KeyCentres& centres = params.centres;
  if (centres.channels == nullptr || (!params.d_lse.present() && !params.rows.sinks.present())) return;
  const int sequence = params.sequences.packed() ? params.sequences.holder_of(at.token) : static_cast<int>(at.batch);
  if (sequence < 0) return;
  const View own{centres.of(centres.number(sequence, params.group_heads.floor(at.head))), centres.dtype};
  const auto centre = Elements<kColumns>::read(own, column);
  const float sum = true_sum(params.rows, params.d_lse, at);
  for (int i = 0; i < kColumns; ++i) d_q.x[i] = centre.x[i] == 0 ? d_q.x[i] : fmaf(sum, centre.x[i], d_q.x[i]);
}

// Rows are taken in the order of the sums.
ONCHIP_INLINE RowIndex row_at(const RoundQueriesParams& params, i64 row) {
  const u32 tokens = params.sequences.tokens.queries;
  if (params.sums.head_step == 1) return RowIndex::of(row, tokens, params.heads);
  const int head = static_cast<int>(static_cast<u64>(row) / params.sums.head_step);
  RowIndex at = RowIndex::of(row - head * params.sums.head_step, tokens, 1);
  at.head = head;
  return at;
}

extern "C" __global__ void __launch_bounds__(RoundQueriesParams::kThreads)
    onchip_round_queries(const __grid_constant__ RoundQueriesParams params) {
  ptx::let_next_kernel_start();
  const int in_cta = params.row_threads.floor(threadIdx.x),
            column = kColumns * params.row_threads.remainder(threadIdx.x);
  const i64 row = i64{blockIdx.x} * params.cta_rows() + in_cta;
  const RowIndex at = row_at(params, row);
  ptx::wait_for_previous_kernel();
  if (in_cta >= params.cta_rows() || row >= params.row_count) return;
  auto d_q = Elements<kColumns>::read({params.sums.of(row, round_up(params.dim, 16)), kFloat32}, 8 * column);
  add_centre(d_q, params, at, column);
  for (float& x : d_q.x) x *= params.scale;
  if constexpr (kConfig.aligned) d_q.put(params.d_q, at.in(params.d_q, column), params.accumulate);
#pragma unroll
  for (int i = 0; i < kColumns && !kConfig.aligned; ++i) {
    if (column + i < params.dim)
      Elements<1>{{d_q.x[i]}}.put(params.d_q, at.in(params.d_q, column + i), params.accumulate);
  }
}

}  // namespace onchip::sm80
