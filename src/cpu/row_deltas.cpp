#include "cpu/row_deltas.hpp"

#include <cmath>

#include "cpu/parallel.hpp"
#include "cpu/sequences.hpp"

namespace onchip::cpu {
namespace {

DotProduct out_dot_gradient(const Backward& problem, const TileOps& ops, RowIndex index) {
  const int dim = problem.forward.v_head_dim;
  RowValues out;
  RowValues d_out;
  ops.load(rows_at(problem.forward.out, index), 1, dim, {out.data(), 0});
  ops.load(rows_at(problem.d_out, index), 1, dim, {d_out.data(), 0});
  return ops.dot(out.data(), d_out.data(), dim);
}

float sink_gradient(const Attention& problem, const View& deltas, int head) {
  const float sink = float_at(problem.sinks, {0, 0, head});
  double sum = 0;
  for (int batch = 0; batch < problem.tensor_batch(); ++batch) {
    for (int token = 0; token < problem.q_tokens; ++token) {
      const float lse = float_at(problem.lse, {batch, token, head});
      if (lse != kMinusInfinity) sum -= std::exp(sink - lse) * float_at(deltas, {batch, token, head});
    }
  }
  return static_cast<float>(sum);
}

}  // namespace

void write_row_deltas(const Backward& problem, const TileOps& ops, const View& deltas, const View& error_bounds) {
  const Attention& forward = problem.forward;
  const auto d_lse = [&](RowIndex index) { return problem.d_lse.present() ? float_at(problem.d_lse, index) : 0.0F; };
  for_each_row(forward.tensor_batch(), forward.q_tokens, forward.heads, 2 * forward.v_head_dim, [&](RowIndex index) {
    const DotProduct dot = out_dot_gradient(problem, ops, index);
    float_at(deltas, index) = dot.sum - d_lse(index);
    if (error_bounds.present()) float_at(error_bounds, index) = epsilon_of(forward.out) * dot.magnitude;
  });
  // Padding has a constant output, whatever its d_out holds, but its LSE is the sink.
  for_each_padding_row(forward, forward.cu_seqlens_q, forward.q_tokens, forward.heads,
                       [&](RowIndex index) { float_at(deltas, index) = -d_lse(index); });
}

void write_sink_gradients(const Backward& problem, const View& deltas) {
  constexpr double kWorkPerRow = 256;
  const Attention& forward = problem.forward;
  for_each_task(forward.heads, kWorkPerRow * forward.tensor_batch() * forward.q_tokens * forward.heads, [&](int head) {
    float& gradient = float_at(problem.d_sinks, {0, 0, head});
    gradient = sink_gradient(forward, deltas, head) + (problem.accumulate ? gradient : 0);
  });
}

}  // namespace onchip::cpu
