// What the structure of a function tells about each of its nodes.
#pragma once

#include <optional>
#include <vector>

#include "common/function/values.h"
#include "core/function.hpp"

namespace onchip::function {

// Sets of what a value depends on.
inline constexpr unsigned kUsesScore = 1, kUsesBatch = 2, kUsesHead = 4, kUsesRow = 8, kUsesKey = 16, kUsesTensor = 32;
inline constexpr unsigned kVaries = kUsesScore | kUsesRow | kUsesKey;

// Unless a call's integers or tensors pass these bounds, its indices are computed in 32 bits.
inline constexpr i64 kMostSmallNumber = 1 << 27;
inline constexpr i64 kMostSmallOffset = (i64{1} << 31) - 1;

bool is_small(const Function& function);

struct NodeFacts {
  unsigned uses = 0;
  Interval range = Interval::any_integer();  // of an integer, at any lengths
  std::optional<i64> drift;                  // what it gains when the row and the key both gain 1, if that is constant
  bool decides = false;                      // it leads to a comparison or an integer, so an ulp can matter

  [[nodiscard]] bool fits_int() const { return range.least >= -kMostSmallOffset - 1 && range.most <= kMostSmallOffset; }
};

// Only the first `own_nodes` decide anything. The rest are derivatives.
std::vector<NodeFacts> analyse(const Function& function, int own_nodes, bool small);

Walk walk_of(const Function& function, const std::vector<NodeFacts>& facts, const onchip_node& load);

// For each tensor, the side along which a summary helps to bound its loads, or -1.
std::vector<int> summarised_sides(const Function& function, const std::vector<NodeFacts>& facts);

// The traits of a score function, but for `nonlinear`.
Kind score_traits(const Function& function, const std::vector<NodeFacts>& facts);

}  // namespace onchip::function
