#include "gpu/launch/paged_forward.hpp"

#include <bit>

namespace onchip::cuda {
namespace {

StoredRows stored_rows(const View& numbers, const View& scales, const CacheBlockScales& blocks) {
  if (blocks.channels == 0) return {numbers, scales};
  return {numbers, blocks.scales, std::countr_zero(static_cast<unsigned>(blocks.channels))};
}

}  // namespace

StoredRows stored_keys(const Paged& paged) {
  StoredRows keys = stored_rows(paged.attention.k, paged.scales.k, paged.format.k_blocks);
  keys.offset = KeyOffset::of(paged.format.k_offset);
  return keys;
}

StoredRows stored_values(const Paged& paged) {
  return stored_rows(paged.attention.v, paged.scales.v, paged.format.v_blocks);
}

ForwardParams paged_hopper_params(const Paged& paged, const Attention& problem, const plan::ForwardPlan& plan,
                                  const Queue& queue, const int* table_rows) {
  ForwardParams params = hopper_params(problem, plan, queue);
  params.q = query_map(problem.q, problem.head_dim, problem, plan.work);
  params.paged = {.single_values = {},
                  .pages = paged.pages,
                  .table_rows = table_rows,
                  .k = problem.k,
                  .v = problem.v,
                  .head_dim = problem.head_dim,
                  .scales = paged.scales};
  if (!plan.kernel.source.gathered()) {
    params.k = page_map(paged, problem.k, problem.head_dim, plan.work.key_grain.value());
    params.v = page_map(paged, problem.v, problem.v_head_dim, plan.work.key_grain.value());
    params.paged.single_values = page_map(paged, problem.v, problem.v_head_dim, 1);
  }
  return params;
}

sm80::ForwardParams paged_sm80_params(const Paged& paged, const Attention& problem, const plan::ForwardPlan& plan,
                                      const int* table_rows) {
  sm80::ForwardParams params = sm80_params(problem, plan);
  params.k = stored_keys(paged);
  params.v = stored_values(paged);
  params.rope = paged.format.k_rope;
  params.static_scales = !paged.scales.dynamic;
  params.pages = paged.pages;
  params.table_rows = table_rows;
  return params;
}

}  // namespace onchip::cuda
