// Compiled once for each instruction set.
#include "cpu/simd/loads.hpp"
#include "cpu/simd/multiply.hpp"
#include "cpu/simd/nodes.hpp"
#include "cpu/simd/rows.hpp"
#include "cpu/simd/scores.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

constinit const TileOps kTileOps = {
    .name = ONCHIP_CPU_ISA_NAME,
    .lanes = kLanes,
    .load = load_rows,
    .store = store_row,
    .transpose = transpose,
    .row_norms = row_norms,
    .all_finite = all_finite,
    .multiply = multiply,
    .dot_rows = dot_rows,
    .dot = dot,
    .cap_scores = cap_scores,
    .add_alibi = add_alibi,
    .add_bias = add_bias,
    .hide_minus_infinity = hide_minus_infinity,
    .fill_hidden = fill_hidden,
    .fill_unkept = fill_unkept,
    .drop = drop,
    .advance_softmax = advance_softmax,
    .differentiate_softmax = differentiate_softmax,
    .add_row_sums = add_row_sums,
    .scale_pairs = scale_pairs,
    .evaluate = evaluate,
    .locate = locate,
    .spread = spread,
    .hide_false = hide_false,
};

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
