#include "cuda/quantize.hpp"

#include "cuda/arguments.hpp"
#include "plan/common.hpp"
#include "plan/quantized_layout.hpp"
#include "sm90/quantize_params.h"

namespace onchip::cuda {
namespace {

QuantizeTiling tiling_of(const QuantizedLayout& layout) { return {layout.depth, layout.v_columns, layout.block_keys}; }

Specialised centres_kernel(int dtype) { return {"centres", {{{"kDtype", dtype}}}}; }

Specialised quantize_kernel(int dtype, QuantizeTiling tiling) {
  return {"quantize",
          {{{"kDtype", dtype},
            {"kDepth", tiling.depth},
            {"kVColumns", tiling.v_columns},
            {"kBlockKeys", tiling.block_keys}}},
          tiling.shared_bytes()};
}

QuantizeParams quantize_params(const Quantize& problem, const QuantizedLayout& layout) {
  const Attention& inputs = problem.inputs;
  const auto tensor = [&](const View& input, int tokens, int heads, int dim, void* out, i64 scales_at, i64 centres_at) {
    u8* const bytes = static_cast<u8*>(out);
    return QuantizeParams::Tensor{.input = by_origin(input, inputs),
                                  .dim = dim,
                                  .heads = Divisor(greater(heads, 1)),
                                  .blocks = Divisor(greater(layout.blocks(tokens), 1)),
                                  .numbers = bytes,
                                  .scales = bytes + scales_at,
                                  .centres = reinterpret_cast<float*>(bytes + centres_at)};
  };
  return {.q = tensor(inputs.q, inputs.q_tokens, inputs.heads, inputs.head_dim, problem.q_out, layout.q_scales_at(), 0),
          .k = tensor(inputs.k, inputs.kv_tokens, inputs.kv_heads, inputs.head_dim, problem.k_out, layout.k_scales_at(),
                      layout.k_centres_at()),
          .v = tensor(inputs.v, inputs.kv_tokens, inputs.kv_heads, inputs.v_head_dim, problem.v_out,
                      layout.v_exponents_at(), layout.v_centres_at()),
          .sequences = plan::sequences_of(inputs),
          .layout = layout,
          .group = Divisor(greater(inputs.heads / inputs.kv_heads, 1))};
}

// Queries take slots as keys do, and those after the last sequence of a packed batch may need one more.
i64 query_slots(Sequences batch, const QuantizedLayout& layout) {
  batch.tokens.keys = batch.tokens.queries;
  return layout.slots_for(batch) + (batch.packed() ? 1 : 0);
}

}  // namespace

KernelFamily quantize_family(const Attention& inputs) {
  return {centres_kernel(inputs.q.dtype), quantize_kernel(inputs.q.dtype, tiling_of(plan::quantized_layout(inputs)))};
}

void quantize(const Quantize& problem, void* stream) {
  const Attention& inputs = problem.inputs;
  device_limits(inputs.device);
  if (inputs.kv_heads == 0) return;
  const QuantizedLayout layout = plan::quantized_layout(inputs);
  const QuantizeTiling tiling = tiling_of(layout);
  QuantizeParams params = quantize_params(problem, layout);
  params.kv_tiles = plan::checked_tracks(layout.slots * inputs.kv_heads).value();
  const i64 q_tiles = query_slots(params.sequences, layout) * inputs.heads;
  const int tiles = plan::checked_tracks(2 * i64{params.kv_tiles} + q_tiles).value();
  const int centres = inputs.batch == 0 ? 0 : plan::checked_tracks(2 * i64{inputs.batch} * inputs.kv_heads).value();

  const DeviceScope scope(inputs.device);
  const auto run = [&](const Specialised& config, int blocks, int threads) {
    const Kernel kernel = kernel_for(inputs.device, config, [&] { return quantize_family(inputs); });
    if (blocks > 0) launch(kernel, blocks, threads, &params, stream);
  };
  run(centres_kernel(inputs.q.dtype), centres, tiling.centres_threads());
  run(quantize_kernel(inputs.q.dtype, tiling), tiles, 32 * tiling.warps());
}

}  // namespace onchip::cuda
