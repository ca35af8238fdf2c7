#include <bit>

#include "gpu/backend.hpp"
#include "gpu/jit/kernel_table.hpp"
#include "gpu/plan/common.hpp"
#include "portable/append/params.h"

namespace onchip::cuda {
namespace {

AppendParams append_params(const Append& problem) {
  int token_warps = 0;
  const auto tensor = [&](const View& from, const View& to, const View& scales, int heads, int dim) {
    const auto row_lanes = std::bit_ceil(static_cast<unsigned>(dim / AppendParams::kLaneChannels));
    const AppendParams::Tensor result{from, to, scales, heads, dim, std::countr_zero(row_lanes), token_warps};
    token_warps += ceil_div(heads, result.heads_per_warp());
    return result;
  };
  const bool packed = problem.cu_seqlens.present();
  AppendParams params{
      .q = tensor(problem.q, problem.q_out, {}, problem.heads, problem.head_dim),
      .k = tensor(problem.k, problem.cache.k, problem.cache.scales.k, problem.kv_heads, problem.head_dim),
      .v = tensor(problem.v, problem.cache.v, problem.cache.scales.v, problem.kv_heads, problem.v_head_dim),
      .rotary = {problem.cos, problem.sin, problem.positions, problem.rotary_positions, problem.rotary_pairs,
                 problem.interleaved},
      .sequences = {.count = problem.batch,
                    .tokens = {.queries = problem.tokens},
                    .is_packed = packed,
                    .q_starts = problem.cu_seqlens.as<const int>(),
                    .q_starts_stride = problem.cu_seqlens.batch_stride},
      .pages = problem.cache.pages,
      .dynamic_scales = problem.cache.scales.dynamic,
      .tokens = Divisor(max(problem.tokens, 1)),
      .token_warps = Divisor(max(token_warps, 1))};
  const i64 warps = i64{packed ? 1 : problem.batch} * problem.tokens * token_warps;
  if (warps > 0) params.warps = plan::checked_tracks(warps).value();
  return params;
}

}  // namespace

void append(const Append& problem, void* stream) {
  supported_device(problem.device);  // even an empty call is refused on other GPUs
  const AppendParams params = append_params(problem);
  if (params.warps == 0) return;
  const DeviceScope scope(problem.device);
  const AppendConfig config{problem.k.dtype, problem.cache.k.dtype == kE4M3};
  launch(kernel_for(problem.device, config), ceil_div(params.warps, AppendParams::kWarps), 32 * AppendParams::kWarps,
         &params, stream);
}

}  // namespace onchip::cuda
