// Attention on quantised operands, which turn back into float32 as their tiles are loaded.
//
// Rows of Q and K get one more channel, which holds the row's shift in Q and 1 in K, so the product includes it.
#include "cpu/quantized.hpp"

#include <bit>
#include <cmath>

#include "cpu/backend.hpp"
#include "cpu/forward.hpp"

namespace onchip::cpu {
namespace {

// From a function that writes one row.
template <typename ReadRow>
RowSource row_by_row(int dim, ReadRow read_row) {
  const auto reader = [=](const Sequence& sequence, RowIndex index, int count, Matrix to) {
    for (int row = 0; row < count; ++row, ++index.token) read_row(sequence, index, to.row(row));
  };
  return {reader, dim};
}

void attend_quantized(const Attention& problem, const QuantizedOperands& operands, const TileOps& ops) {
  const int depth = operands.layout().depth;
  const bool centred = plan::centres_values(problem);
  const bool shifts = !problem.masked();
  const auto load_and_extend = [&](TensorRows codes, float scale, float last_channel, float* row) {
    codes.scales = &scale;
    ops.load(codes, 1, depth, {row, 0});
    std::fill_n(row + depth, kMaxLanes, 0.0F);
    row[depth] = last_channel;
  };
  const auto read_query = [&](const Sequence& /*sequence*/, RowIndex index, float* row) {
    const QueryScale scale = operands.q_scale(index);
    load_and_extend(operands.q_row(index), scale.scale, shifts ? scale.shift : 0, row);
  };
  const auto read_key = [&](const Sequence& sequence, RowIndex index, float* row) {
    const auto place = operands.place_of(sequence, index.head, index.token - sequence.first_key);
    const float shared_scale = operands.key_block(place.slot).scale;
    load_and_extend(operands.k_row(place), shared_scale != 0 ? shared_scale : operands.key_scale(place).scale(), 1,
                    row);
    const RowValues centre = operands.centre_of(place.slot, operands.key_scale(place).centre(), ops);
    for (int at = 0; at < depth; ++at) row[at] += centre[at];
  };
  const auto read_value = [&](const Sequence& sequence, RowIndex index, float* row) {
    const auto place = operands.place_of(sequence, index.head, index.token - sequence.first_key);
    // Once the E4M3 codes are contiguous, they convert a vector at a time.
    const u8* const spread = operands.v_row(place, centred);
    std::array<u8, ONCHIP_MAX_FP8_HEAD_DIM> codes;
    for (int at = 0; at < problem.v_head_dim; ++at) codes[at] = spread[QuantizedLayout::in_v_block(0, at)];
    ops.load(QuantizedOperands::codes(codes.data(), kE4M3), 1, problem.v_head_dim, {row, 0});
    const ValueBlock& block = operands.value_block(place.slot, centred);
    const float lift = block.uneven != 0 ? std::bit_cast<float>(u32{block.lifts[place_in_block(place.key)]} << 16) : 0;
    const float scale = std::exp2(block.exponent + lift);
    const float* centres = centred ? operands.v_centres(sequence.index, index.head) : kZeroRow.data();
    for (int at = 0; at < problem.v_head_dim; ++at) row[at] = row[at] * scale + centres[at];
  };
  attend(
      problem,
      {row_by_row(depth + 1, read_query), row_by_row(depth + 1, read_key), row_by_row(problem.v_head_dim, read_value)},
      ops);
}

void attend_descaled(const Attention& problem, const TileOps& ops) {
  const auto source = [&](const View& numbers, const View& descales, int dim, int group) {
    const auto reader = [&, dim, group](const Sequence& sequence, RowIndex index, int count, Matrix to) {
      TensorRows rows = rows_at(numbers, index);
      rows.scales = descales.as<const float>() + descales.offset(sequence.index, 0, index.head / group);
      ops.load(rows, count, dim, to);
    };
    return RowSource{reader, dim};
  };
  attend(problem,
         {source(problem.q, problem.q_descale, problem.head_dim, problem.heads / problem.kv_heads),
          source(problem.k, problem.k_descale, problem.head_dim, 1),
          source(problem.v, problem.v_descale, problem.v_head_dim, 1)},
         ops);
}

}  // namespace

RowValues QuantizedOperands::centre_of(i64 slot, int centre, const TileOps& ops) const {
  std::array<RowValues, 2> terms;
  for (int term = 0; term < 2; ++term)
    ops.load(centre_row(slot, centre, term), 1, layout_.depth, {terms[term].data(), 0});
  const float scale = key_block(slot).centre_scales[centre];
  for (int at = 0; at < layout_.depth; ++at) terms[0][at] = (terms[0][at] + terms[1][at] * rest_unit(type_)) * scale;
  return terms[0];
}

RowValues rounded_row(const float* row, int dim, float gain, int type, const TileOps& ops) {
  std::array<u8, ONCHIP_MAX_FP8_HEAD_DIM> codes;
  RowValues stored;
  ops.store(row, gain, dim, QuantizedOperands::codes(codes.data(), type), false);
  ops.load(QuantizedOperands::codes(codes.data(), type), 1, dim, {stored.data(), 0});
  return stored;
}

double rounding_error(const float* row, int dim, float gain, int type, const TileOps& ops) {
  const RowValues stored = rounded_row(row, dim, gain, type, ops);
  float squares = 0;
  for (int at = 0; at < dim; ++at) {
    const float difference = stored[at] - row[at] * gain;
    squares += difference * difference;
  }
  return squares / (double{gain} * gain);
}

void forward_in_eight_bits(const Attention& problem, const TileOps& ops) {
  if (problem.descaled()) return attend_descaled(problem, ops);
  if (!problem.quantizes)
    return attend_quantized(problem, {problem, problem.q.data, problem.k.data, problem.v.data}, ops);
  const QuantizedLayout layout = plan::quantized_layout(problem);
  const Buffer q(layout.q_bytes() / sizeof(float));
  const Buffer k(layout.k_bytes() / sizeof(float));
  const Buffer v(layout.v_bytes() / sizeof(float));
  quantize({problem, q.data(), k.data(), v.data()}, ops);
  attend_quantized(problem, {problem, q.data(), k.data(), v.data()}, ops);
}

}  // namespace onchip::cpu
