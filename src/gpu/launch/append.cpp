#include <bit>

#include "common/rotation.h"
#include "gpu/backend.hpp"
#include "gpu/jit/kernel_table.hpp"
#include "gpu/launch/families.hpp"
#include "gpu/plan/common.hpp"
#include "portable/append/params.h"

namespace onchip::cuda {
namespace {

AppendParams append_params(const Append& problem) {
  int token_warps = 0;
  const Cache& cache = problem.cache;
  const auto log2_lanes = [](int channels) {
    const int lanes = min(channels, AppendParams::kWarpChannels) / AppendParams::kLaneChannels;
    return std::countr_zero(std::bit_ceil(static_cast<unsigned>(lanes)));
  };
  const auto tensor = [&](const View& from, const View& to, const CacheBlockScales& scales, int heads, int dim,
                          int apart) {
    const int spans = ceil_div(dim, AppendParams::kWarpChannels);
    const AppendParams::Tensor result{.from = from,
                                      .to = to,
                                      .scales = scales.scales,
                                      .heads = heads,
                                      .dim = dim,
                                      .log2_row_lanes = log2_lanes(dim),
                                      .first_warp = token_warps,
                                      .spans = Divisor(max(spans, 1)),
                                      .stored_dim = dim - apart,
                                      .log2_scale_lanes = log2_lanes(scales.channels)};
    token_warps += ceil_div(heads, result.heads_per_warp()) * spans;
    return result;
  };
  // Any other scale stands for one block of the whole row.
  const bool has_blocks = cache.format.k_blocks.channels > 0;
  const CacheBlockScales k_scales =
      has_blocks ? cache.format.k_blocks : CacheBlockScales{cache.scales.k, problem.head_dim};
  const CacheBlockScales v_scales =
      has_blocks ? cache.format.v_blocks : CacheBlockScales{cache.scales.v, problem.v_head_dim};
  const bool packed = problem.cu_seqlens.present();
  AppendParams params{
      .q = tensor(problem.q, problem.q_out, {}, problem.heads, problem.head_dim, 0),
      .k = tensor(problem.k, cache.k, k_scales, problem.kv_heads, problem.head_dim, cache.format.rope_dim),
      .v = tensor(problem.v, cache.v, v_scales, problem.kv_heads, problem.v_head_dim, 0),
      .rope_cache = cache.format.k_rope,
      .k_offset = KeyOffset::of(cache.format.k_offset),
      .k_gain = recipe::rotation_gain(problem.head_dim),
      .slots = problem.slots,
      .wide_slots = problem.slots.dtype == ONCHIP_INT64,
      .rotary = {problem.cos, problem.sin, problem.positions, problem.rotary_positions, problem.rotary_pairs,
                 problem.rotary_offset, problem.interleaved},
      .sequences = {.count = problem.batch,
                    .tokens = {.queries = problem.tokens},
                    .is_packed = packed,
                    .q_starts = problem.cu_seqlens.as<const int>(),
                    .q_starts_stride = problem.cu_seqlens.batch_stride},
      .pages = cache.pages,
      .dynamic_scales = cache.scales.dynamic || has_blocks,
      .tokens = Divisor(max(problem.tokens, 1)),
      .token_warps = Divisor(max(token_warps, 1))};
  const i64 warps = i64{packed ? 1 : problem.batch} * problem.tokens * token_warps;
  if (warps > 0) params.warps = plan::checked_tracks(warps).value();
  return params;
}

}  // namespace

AppendConfig append_config(int dtype, int cache_dtype, const TokenFormat& format) {
  const auto has_exponents = [](const CacheBlockScales& blocks) { return blocks.scales.dtype == ONCHIP_FLOAT8_E8M0; };
  return {dtype, cache_dtype == kE4M3, has_exponents(format.k_blocks) || has_exponents(format.v_blocks),
          cache_dtype == kInt8, format.k_offset.present()};
}

void append(const Append& problem, void* stream) {
  supported_device(problem.device);  // even an empty call is refused on other GPUs
  const AppendParams params = append_params(problem);
  if (params.warps == 0) return;
  const DeviceScope scope(problem.device);
  const AppendConfig config = append_config(problem.k.dtype, problem.cache.k.dtype, problem.cache.format);
  launch(kernel_for(problem.device, config), ceil_div(params.warps, AppendParams::kWarps), 32 * AppendParams::kWarps,
         &params, stream);
}

}  // namespace onchip::cuda
