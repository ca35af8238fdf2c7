#include "plan/quantized_layout.hpp"

#include "plan/common.hpp"
#include "plan/tuning.hpp"

namespace onchip::plan {

QuantizedLayout quantized_layout(const Attention& problem) {
  // The forward kernel's block of keys must divide the block of a scale.
  const int width = greater(problem.head_dim, problem.v_head_dim);
  const int block_keys = width <= 64 ? 128 : width <= 128 ? 192 : 96;
  QuantizedLayout layout{.sequences = problem.batch,
                         .heads = problem.heads,
                         .kv_heads = problem.kv_heads,
                         .depth = round_up(problem.head_dim, 32),
                         .v_columns = round_up(problem.v_head_dim, 16),
                         .block_keys = tuned("scale_keys", block_keys),
                         .q_rows = query_rows(problem),
                         .k_rows = key_rows(problem)};
  layout.slots = layout.slots_for(sequences_of(problem));
  return layout;
}

}  // namespace onchip::plan
