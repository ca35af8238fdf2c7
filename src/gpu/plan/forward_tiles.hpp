// The table of forward tiles.
#pragma once

#include <array>
#include <span>
#include <variant>

#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "sm80/forward/params.h"
#include "sm90/forward/config.h"

namespace onchip::plan {

// A forward kernel of either architecture, and what the planner needs to know of it.
struct ForwardKernel {
  std::variant<ForwardConfig, sm80::ForwardConfig> config;
  int rows = 0;  // in a tile
  int keys = 0;  // in a block
  int threads = 0;
  int ctas_per_sm = 1;
  bool aligned_out = true;
  KeySource source;

  bool operator==(const ForwardKernel&) const = default;

  [[nodiscard]] bool is_hopper() const { return std::holds_alternative<ForwardConfig>(config); }
  [[nodiscard]] const ForwardConfig& hopper() const { return std::get<ForwardConfig>(config); }
  [[nodiscard]] int halves() const { return is_hopper() ? hopper().halves : 1; }
};

struct ForwardChoice {
  ForwardKernel kernel;
  double speed = 1;     // on long tiles, relative to the family's first member
  int fewest_keys = 0;  // it is chosen only if an average row sees this many
};

// The forward kernels that a call may run on, whatever its lengths and head counts.
class ForwardFamily {
 public:
  ForwardFamily(const Attention& problem, const Arch& arch, KeySource source = {});

  [[nodiscard]] std::span<const ForwardChoice> members() const { return {members_.data(), size_}; }

 private:
  void add_hopper(const Attention& problem, const Arch& arch, KeySource source);
  void add_eight_bits(ForwardConfig config, const Arch& arch);
  void add_sm80(const Attention& problem, const Arch& arch, KeySource source);
  void add(ForwardConfig config, ForwardTiling tiling, double speed, int fewest_keys);

  std::array<ForwardChoice, 2> members_;
  size_t size_ = 0;
};

}  // namespace onchip::plan
