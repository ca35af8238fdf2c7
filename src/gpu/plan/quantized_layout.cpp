#include "gpu/plan/quantized_layout.hpp"

#include "gpu/plan/common.hpp"

namespace onchip::plan {

QuantizedLayout quantized_layout(const Attention& problem) {
  const bool centres_values = problem.visibility.hides_nothing();
  return {.sequences = problem.batch,
          .heads = problem.heads,
          .kv_heads = problem.kv_heads,
          .depth = round_up(problem.head_dim, 32),
          .v_columns = round_up(problem.v_head_dim, 16),
          .plain_values = !problem.quantizes || !centres_values,
          .centred_values = !problem.quantizes || centres_values,
          .q_rows = query_rows(problem),
          .slots = QuantizedLayout::slots_for(sequences_of(problem))};
}

}  // namespace onchip::plan
