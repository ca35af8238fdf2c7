// Decides whether long prefills copy their keys out of the cache first, and how much room the copy gets.
#pragma once

#include <optional>

#include "gpu/plan/forward_plan.hpp"
#include "portable/unpage/params.h"

namespace onchip::plan {

struct UnpagePlan {
  UnpageConfig config;
  UnpageWork work;
  ForwardPlan forward;  // that reads the copy

  // Offsets in the workspace.
  size_t counting_at = 0;
  size_t table_rows_at = 0;
  size_t copied_lengths_at = 0;
  size_t other_lengths_at = 0;
  size_t keys_at = 0;
  size_t values_at = 0;
};

// Nothing if calls of this kind never copy.
std::optional<UnpageConfig> unpage_config(const Paged& paged, KeySource source, const Arch& arch);

// The call as it would be on a copy of so many runs, but without addresses for its keys and tables.
Paged on_copy(const Paged& paged, int runs);

// Leaves `forward` to the caller. Nothing if no sequence can repay a copy.
std::optional<UnpagePlan> plan_unpage(const Paged& paged, KeySource source, const Sequences& sequences,
                                      const Arch& arch, Arena& arena);

}  // namespace onchip::plan
