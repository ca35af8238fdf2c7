#include "gpu/launch/arguments.hpp"
#include "gpu/launch/families.hpp"
#include "gpu/plan/common.hpp"
#include "portable/quantize/params.h"

namespace onchip::cuda {
namespace {

QuantizeParams quantize_params(const Quantize& problem, const QuantizedLayout& layout) {
  const Attention& inputs = problem.inputs;
  const auto tensor = [&](const View& input, int tokens, int heads, int dim, void* out) {
    return QuantizeParams::Tensor{.input = by_origin(input, inputs),
                                  .dim = dim,
                                  .heads = Divisor(heads),
                                  .blocks = Divisor(max(QuantizedLayout::blocks(tokens), 1)),
                                  .operand = static_cast<u8*>(out)};
  };
  const auto at = [](void* operand, i64 bytes) { return static_cast<u8*>(operand) + bytes; };
  const i64 centred_heads = layout.centred_values ? i64{inputs.batch} * inputs.kv_heads : 0;
  return {.q = tensor(inputs.q, inputs.q_tokens, inputs.heads, inputs.head_dim, problem.q_out),
          .k = tensor(inputs.k, inputs.kv_tokens, inputs.kv_heads, inputs.head_dim, problem.k_out),
          .v = tensor(inputs.v, inputs.kv_tokens, inputs.kv_heads, inputs.v_head_dim, problem.v_out),
          .q_scales = reinterpret_cast<QueryScale*>(at(problem.q_out, layout.q_scales_at())),
          .key_blocks = reinterpret_cast<KeyBlock*>(at(problem.k_out, layout.key_blocks_at())),
          .v_centres = reinterpret_cast<float*>(at(problem.v_out, layout.v_centres_at())),
          .sequences = plan::sequences_of(inputs),
          .layout = layout,
          .group = Divisor(inputs.heads / inputs.kv_heads),
          .kv_tiles = plan::checked_tracks(layout.slots * inputs.kv_heads).value(),
          .v_centre_ctas =
              centred_heads == 0 ? 0 : plan::checked_tracks(centred_heads * ceil_div(layout.v_columns, 32)).value()};
}

// Queries take slots as keys do, and those after the last sequence of a packed batch may need one more.
i64 query_slots(Sequences batch) {
  batch.tokens.keys = batch.tokens.queries;
  return QuantizedLayout::slots_for(batch) + (batch.packed() ? 1 : 0);
}

}  // namespace

KernelFamily quantize_family(const Attention& inputs) {
  const QuantizedLayout layout = plan::quantized_layout(inputs);
  return {CentresConfig{inputs.q.dtype, layout.depth}, QuantizeConfig{inputs.q.dtype, layout.depth, layout.v_columns}};
}

void quantize(const Quantize& problem, void* stream) {
  const Attention& inputs = problem.inputs;
  require_hopper(inputs.device, "FP8 attention");  // even an empty call is refused on other GPUs
  const QuantizedLayout layout = plan::quantized_layout(inputs);
  const QuantizeParams params = quantize_params(problem, layout);
  const i64 q_tiles = query_slots(params.sequences) * inputs.heads;
  const int tiles = plan::checked_tracks(2 * i64{params.kv_tiles} + q_tiles).value();

  const DeviceScope scope(inputs.device);
  const auto run = [&](const KernelConfig& config, int blocks, int threads) {
    const Kernel kernel = kernel_for(inputs.device, config, [&] { return quantize_family(inputs); });
    launch(kernel, blocks, threads, &params, stream);
  };
  run(CentresConfig{inputs.q.dtype, layout.depth}, params.v_centre_ctas + params.kv_tiles,
      QuantizeParams::kCentresThreads);
  run(QuantizeConfig{inputs.q.dtype, layout.depth, layout.v_columns}, tiles, 32 * QuantizeConfig::kWarps);
}

}  // namespace onchip::cuda
