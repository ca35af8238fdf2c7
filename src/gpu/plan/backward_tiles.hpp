// The table of backward tiles.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "sm80/backward/params.h"
#include "sm90/backward/config.h"

namespace onchip::plan {

// The kernels that a call runs on, whatever its lengths and head counts.
struct BackwardPasses {
  BackwardConfig main;
  std::optional<BackwardConfig> values;  // dV, where the main pass has no room for it
};

BackwardPasses backward_passes(const Backward& problem, const Arch& arch);
sm80::BackwardConfig sm80_backward_config(const Backward& problem, const Arch& arch);

}  // namespace onchip::plan
