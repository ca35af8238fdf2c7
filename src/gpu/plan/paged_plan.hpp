// Divides a step of serving among the kernels. Only shapes decide: the lengths are on the device.
#pragma once

#include "gpu/plan/decode_plan.hpp"
#include "gpu/plan/forward_plan.hpp"
#include "gpu/plan/mla_plan.hpp"
#include "gpu/plan/unpage_plan.hpp"

namespace onchip::plan {

// The queries of sequences that share a prefix are gathered into a packed batch, which attends to the prefixes.
struct PrefixPlan {
  Attention gathered;  // without its tensors
  ForwardPlan forward;

  // Offsets in the workspace.
  size_t matches_at = 0;
  size_t prefixes_at = 0;
  size_t starts_at = 0;
  size_t lengths_at = 0;
  size_t table_rows_at = 0;
  size_t queries_at = 0;
};

// A part without blocks does not run.
struct PagedPlan {
  PrefixPlan prefix;
  ForwardPlan prefill;                // long sequences, and rows outside every sequence
  std::optional<UnpagePlan> unpaged;  // the longest sequences, or all of a batch that is not packed
  DecodePlan decode;
  MlaPlan tall_decode;  // in place of `decode`, whose work then only says which sequences it takes
  size_t workspace_bytes = 0;
};

Sequences paged_sequences(const Paged& problem);
KeySource key_source(const Paged& problem);
PagedPlan plan_paged(const Paged& paged, const Machine& machine);

}  // namespace onchip::plan
