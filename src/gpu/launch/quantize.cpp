#include "gpu/launch/quantize.hpp"

#include "gpu/launch/families.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_call.hpp"
#include "portable/quantize/params.h"

namespace onchip::cuda {
namespace {

template <typename T>
T* part_of(void* operand, i64 bytes) {
  return reinterpret_cast<T*>(static_cast<char*>(operand) + bytes);
}

QuantizeConfig quantize_config(const Attention& inputs, const QuantizedLayout& layout) {
  return {inputs.q.dtype,   inputs.qk_type,      inputs.descaled() ? 32 : layout.depth,
          layout.v_columns, layout.for_mma_sync, layout.fits_values};
}

QuantizeQueriesConfig queries_config(const Attention& inputs, const QuantizedLayout& layout) {
  return {inputs.q.dtype, inputs.qk_type, layout.depth};
}

void run(const Attention& inputs, const Machine& machine, const KernelConfig& config, i64 ctas, int threads,
         const void* params, void* stream) {
  if (ctas == 0) return;
  const Kernel kernel = kernel_for(inputs.device, config, [&] { return quantize_family(inputs, *machine.arch); });
  launch(kernel, plan::checked_tracks(ctas).value(), threads, params, stream);
}

void quantize_queries(const Quantize& problem, const Machine& machine, void* stream) {
  const Attention& inputs = problem.inputs;
  const QuantizedLayout layout = plan::quantized_layout(inputs, !machine.arch->wgmma);
  const int runs = ceil_div(inputs.q_tokens, QuantizeQueriesConfig::kTokens);
  const QuantizeQueriesParams params{
      .inputs = quantized_inputs({inputs, nullptr, problem.k_out, problem.v_out, problem.shifts}, layout, 0),
      .sequences = plan::sequences_of(inputs),
      .heads = Divisor(inputs.heads),
      .group = Divisor(inputs.heads / inputs.kv_heads),
      .runs = Divisor(max(runs, 1)),
      .queries = part_of<u8>(problem.q_out, 0),
      .scales = part_of<QueryScale>(problem.q_out, layout.q_scales_at())};
  run(inputs, machine, queries_config(inputs, layout), i64{inputs.tensor_batch()} * runs * inputs.heads,
      4 * QuantizeQueriesConfig::kTokens, &params, stream);
}

}  // namespace

KernelFamily quantize_family(const Attention& inputs, const Arch& arch) {
  const QuantizedLayout layout = plan::quantized_layout(inputs, !arch.wgmma);
  KernelFamily family{quantize_config(inputs, layout)};
  if (inputs.descaled()) return family;
  family.emplace_back(queries_config(inputs, layout));
  if (arch.wgmma) family.emplace_back(ValueCentresConfig{inputs.q.dtype});
  return family;
}

QuantizedInputs quantized_inputs(const Quantize& operands, const QuantizedLayout& layout, int first_query) {
  const Attention& problem = operands.inputs;
  const auto rows = [&](const View& view) { return by_origin(plan::from_token(view, first_query), problem); };
  const bool centred = layout.centred_values && plan::centres_values(problem);
  QuantizedInputs inputs{
      .q = rows(problem.q),
      .q_scales = {},
      .keys = part_of<u8>(operands.k_out, 0),
      .key_blocks = problem.descaled() ? nullptr : part_of<KeyBlock>(operands.k_out, layout.key_blocks_at()),
      .values = part_of<char>(operands.v_out, layout.values_at(centred)),
      .value_blocks = part_of<ValueBlock>(operands.v_out, layout.value_blocks_at(centred)),
      .v_centres = centred && layout.sequences > 0 ? part_of<float>(operands.v_out, layout.v_centres_at()) : nullptr,
      .head_dim = problem.head_dim,
      .kv_heads = layout.kv_heads,
      .slots = static_cast<u32>(layout.slots),
      .shifts = operands.shifts};
  if (operands.q_out == nullptr) return inputs;
  static_assert(sizeof(QueryScale) == element_bytes(ONCHIP_INT64));
  inputs.q = rows(dense_view(operands.q_out, kFloat16, {problem.q_tokens, problem.heads, layout.depth / 2}));
  inputs.q_scales = rows(dense_view(part_of<char>(operands.q_out, layout.q_scales_at()), ONCHIP_INT64,
                                    {problem.q_tokens, problem.heads, 1}));
  return inputs;
}

void quantize_keys_and_values(const Quantize& problem, const Machine& machine, void* stream) {
  const Attention& inputs = problem.inputs;
  const QuantizedLayout layout = plan::quantized_layout(inputs, !machine.arch->wgmma);
  const QuantizeConfig config = quantize_config(inputs, layout);
  const i64 centre_ctas =
      layout.centred_values ? i64{inputs.batch} * inputs.kv_heads * ceil_div(layout.v_columns, 32) : 0;
  QuantizeParams params{
      .k = by_origin(inputs.k, inputs),
      .v = by_origin(inputs.v, inputs),
      .head_dim = inputs.head_dim,
      .v_dim = inputs.v_head_dim,
      .kv_heads = Divisor(inputs.kv_heads),
      .blocks = Divisor(max(QuantizedLayout::blocks(inputs.kv_tokens), 1)),
      .keys = part_of<u8>(problem.k_out, 0),
      .values = part_of<u8>(problem.v_out, 0),
      .key_blocks = inputs.descaled() ? nullptr : part_of<KeyBlock>(problem.k_out, layout.key_blocks_at()),
      .v_centres = part_of<float>(problem.v_out, layout.v_centres_at()),
      .sequences = plan::sequences_of(inputs),
      .layout = layout,
      .tiles = plan::checked_tracks(layout.slots * inputs.kv_heads).value(),
      .follows_centres = centre_ctas > 0};
  run(inputs, machine, ValueCentresConfig{inputs.q.dtype}, centre_ctas, ValueCentresConfig::kThreads, &params, stream);
  const auto run_tiles = [&](i64 tiles) {
    run(inputs, machine, config, tiles, 32 * QuantizeConfig::kWarps, &params, stream);
  };
  if (!config.fits_values) return run_tiles(i64{params.tiles} * (inputs.descaled() ? 1 : 2));
  run_tiles(params.tiles);
  params.follows_keys = true;
  run_tiles(params.tiles);
}

void quantize(const Quantize& problem, void* stream) {
  const Machine machine = machine_of(problem.inputs);
  const DeviceScope scope(problem.inputs.device);
  quantize_keys_and_values(problem, machine, stream);
  quantize_queries(problem, machine, stream);
}

}  // namespace onchip::cuda
