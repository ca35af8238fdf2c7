// The argument of a forward kernel that reads pages.
#pragma once

#include "gpu/launch/forward.hpp"

namespace onchip::cuda {

StoredRows stored_keys(const Paged& paged);
StoredRows stored_values(const Paged& paged);

// `problem` has the queries and results. `table_rows` is null, or has each sequence's row of the page table.
ForwardParams paged_hopper_params(const Paged& paged, const Attention& problem, const plan::ForwardPlan& plan,
                                  const Queue& queue, const int* table_rows);
sm80::ForwardParams paged_sm80_params(const Paged& paged, const Attention& problem, const plan::ForwardPlan& plan,
                                      const int* table_rows);

template <typename Use>
void with_forward_params(const Paged& paged, const Attention& problem, const plan::ForwardPlan& plan,
                         const Queue& queue, const int* table_rows, Use use) {
  plan.kernel.is_hopper() ? use(paged_hopper_params(paged, problem, plan, queue, table_rows))
                          : use(paged_sm80_params(paged, problem, plan, table_rows));
}

}  // namespace onchip::cuda
