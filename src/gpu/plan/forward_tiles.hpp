// The table of forward tiles.
#pragma once

#include <array>
#include <span>

#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "sm90/forward/config.h"

namespace onchip::plan {

struct ForwardChoice {
  ForwardConfig config;
  double speed = 1;     // on long tiles, relative to the family's first member
  int fewest_keys = 0;  // it is chosen only if an average row sees this many
};

// The forward kernels that a call may run on, whatever its lengths and head counts.
class ForwardFamily {
 public:
  ForwardFamily(const Attention& problem, const Arch& arch, KeySource source = {});

  [[nodiscard]] std::span<const ForwardChoice> members() const { return {members_.data(), size_}; }

 private:
  void add(ForwardConfig config, ForwardTiling tiling, double speed, int fewest_keys);

  std::array<ForwardChoice, 2> members_;
  size_t size_ = 0;
};

}  // namespace onchip::plan
