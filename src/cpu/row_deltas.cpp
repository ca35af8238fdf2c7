#include "cpu/row_deltas.hpp"

#include <cmath>

#include "cpu/parallel.hpp"
#include "cpu/sequences.hpp"

namespace onchip::cpu {
namespace {

int64_t row_count(const Attention& problem) {
  return int64_t{problem.tensor_batch()} * problem.q_tokens * problem.heads;
}

float out_dot_gradient(const Backward& problem, const TileOps& ops, RowIndex index) {
  const int dim = problem.forward.v_head_dim;
  RowValues out;
  RowValues d_out;
  PerRow<float> dot;
  ops.load(rows_at(problem.forward.out, index), 1, dim, {out.data(), 0});
  ops.load(rows_at(problem.d_out, index), 1, dim, {d_out.data(), 0});
  ops.dot_rows({out.data(), 0}, {d_out.data(), 0}, 1, dim, 1, {dot.data(), {0, 1}});
  return dot[0];
}

float sink_gradient(const Attention& problem, const RowDeltas& deltas, int head) {
  const float sink = float_at(problem.sinks, {0, 0, head});
  double sum = 0;
  for (int batch = 0; batch < problem.tensor_batch(); ++batch) {
    for (int token = 0; token < problem.q_tokens; ++token) {
      const float lse = float_at(problem.lse, {batch, token, head});
      if (lse != kMinusInfinity) sum -= std::exp(sink - lse) * deltas.at({batch, token, head});
    }
  }
  return static_cast<float>(sum);
}

}  // namespace

RowDeltas::RowDeltas(const Backward& problem, const TileOps& ops)
    : tokens_(problem.forward.q_tokens), heads_(problem.forward.heads), deltas_(row_count(problem.forward)) {
  const Attention& forward = problem.forward;
  const auto d_lse = [&](RowIndex index) { return problem.d_lse.present() ? float_at(problem.d_lse, index) : 0.0F; };
  for_each_row(forward.tensor_batch(), tokens_, heads_, 2 * forward.v_head_dim, [&](RowIndex index) {
    deltas_.data()[number_of(index)] = out_dot_gradient(problem, ops, index) - d_lse(index);
  });
  // Padding has a constant output, whatever its d_out holds, but its LSE is the sink.
  for (const RowIndex index : unmatched_rows(forward, forward.cu_seqlens_q, tokens_, heads_)) {
    deltas_.data()[number_of(index)] = -d_lse(index);
  }
}

void write_sink_gradients(const Backward& problem, const RowDeltas& deltas) {
  constexpr double kWorkPerRow = 256;
  run_workers(problem.forward.heads, kWorkPerRow * row_count(problem.forward), [&](TaskQueue& queue) {
    for (int64_t task = 0; queue.take(task);) {
      const int head = static_cast<int>(task);
      float& gradient = float_at(problem.d_sinks, {0, 0, head});
      gradient = sink_gradient(problem.forward, deltas, head) + (problem.accumulate ? gradient : 0);
    }
  });
}

}  // namespace onchip::cpu
