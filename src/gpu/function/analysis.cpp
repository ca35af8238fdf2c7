#include "gpu/function/analysis.hpp"

#include <algorithm>
#include <cmath>

#include "common/visibility.h"

namespace onchip::function {
namespace {

NodeFacts facts_of_argument(int op) {
  constexpr Interval kIndex{0, kMaxTokens};
  if (op == ONCHIP_OP_SCORE) return {kUsesScore, Interval::any_integer(), std::nullopt};
  if (op == ONCHIP_OP_BATCH) return {kUsesBatch, kIndex, 0};
  if (op == ONCHIP_OP_HEAD) return {kUsesHead, kIndex, 0};
  if (op == ONCHIP_OP_POSITION) return {kUsesRow, {-kMaxTokens, kMaxTokens}, 1};
  return {op == ONCHIP_OP_ROW ? kUsesRow : kUsesKey, kIndex, 1};
}

Interval range_of(const Function& function, const onchip_node& node, const std::vector<NodeFacts>& facts, bool small) {
  if (node.type == ONCHIP_VALUE_REAL) return Interval::any_integer();
  if (node.type == ONCHIP_VALUE_BOOL) return Interval::any_bool();
  if (node.op == ONCHIP_OP_NUMBER)
    return small ? Interval{-kMostSmallNumber, kMostSmallNumber} : Interval::any_integer();
  if (node.op == ONCHIP_OP_LOAD) {
    const bool is_int = function.tensors[node.slot].dtype == ONCHIP_INT32;
    return is_int ? Interval{-kMostSmallOffset - 1, kMostSmallOffset} : Interval::any_integer();
  }
  const auto operand = [&](int at) { return facts[node.operands[at]].range; };
  return interval_of(node.op, false, operand(0), operand(1), operand(2));
}

std::optional<i64> drift_of(const Function& function, const onchip_node& node, const std::vector<NodeFacts>& facts) {
  if (node.type == ONCHIP_VALUE_INTEGER && (node.op == ONCHIP_OP_ADD || node.op == ONCHIP_OP_SUBTRACT)) {
    const std::optional<i64> left = facts[node.operands[0]].drift, right = facts[node.operands[1]].drift;
    if (!left || !right) return std::nullopt;
    return node.op == ONCHIP_OP_ADD ? wrapping_add(*left, *right) : wrapping_subtract(*left, *right);
  }
  const bool is_still = std::ranges::all_of(function.operands_of(node), [&](int at) { return facts[at].drift == 0; });
  return is_still ? std::optional<i64>(0) : std::nullopt;
}

// Roughly, in instructions.
int cost_of(const onchip_node& node, const NodeFacts& own) {
  const bool is_real = node.type == ONCHIP_VALUE_REAL;
  if (node.op <= ONCHIP_OP_NUMBER) return 0;
  if (node.op == ONCHIP_OP_LOAD) return 10;
  if (node.op == ONCHIP_OP_POWER) return is_real && !own.decides ? 8 : 80;
  if (node.op == ONCHIP_OP_FLOOR_DIVIDE || node.op == ONCHIP_OP_REMAINDER) return own.fits_int() ? 6 : 80;
  const bool is_library_call = node.op == ONCHIP_OP_EXPM1 || node.op == ONCHIP_OP_LOG1P || node.op == ONCHIP_OP_ERF;
  if (is_library_call || (node.op >= ONCHIP_OP_DIVIDE && own.decides)) return 25;
  return node.op > ONCHIP_OP_TANH ? 4 : 1;
}

}  // namespace

bool is_small(const Function& function) {
  const auto has_small_number = [&](const onchip_node& node) {
    if (node.op != ONCHIP_OP_NUMBER || node.type != ONCHIP_VALUE_INTEGER) return true;
    return Interval{-kMostSmallNumber, kMostSmallNumber}.contains(function.integers[node.slot]);
  };
  const auto has_small_offsets = [](const onchip_tensor& tensor) {
    double span = 0;
    for (int side = 0; side < tensor.rank; ++side)
      span += double(tensor.shape[side]) * std::max(std::abs(double(tensor.strides[side])), 1.0);
    return span < double(kMostSmallOffset);
  };
  return std::ranges::all_of(function.nodes, has_small_number) &&
         std::ranges::all_of(function.tensors, has_small_offsets);
}

std::vector<NodeFacts> analyse(const Function& function, int own_nodes, bool small) {
  std::vector<NodeFacts> facts(function.size());
  for (int place = 0; place < function.size(); ++place) {
    const onchip_node& node = function.nodes[place];
    if (node.op <= ONCHIP_OP_KEY) {
      facts[place] = facts_of_argument(node.op);
      continue;
    }
    unsigned uses = node.op == ONCHIP_OP_LOAD ? kUsesTensor : 0;
    for (const int operand : function.operands_of(node)) uses |= facts[operand].uses;
    facts[place] = {uses, range_of(function, node, facts, small), drift_of(function, node, facts)};
  }
  // A score is inexact anyway.
  for (int place = own_nodes - 1; place >= 0; --place) {
    const onchip_node& node = function.nodes[place];
    const bool jumps = node.type != ONCHIP_VALUE_REAL || node.op == ONCHIP_OP_FLOOR || node.op == ONCHIP_OP_ROUND;
    if (!(jumps || facts[place].decides) || (facts[place].uses & kUsesScore) != 0) continue;
    for (const int operand : function.operands_of(node)) facts[operand].decides = true;
  }
  return facts;
}

Walk walk_of(const Function& function, const std::vector<NodeFacts>& facts, const onchip_node& load) {
  const unsigned uses = facts[&load - function.nodes.data()].uses;
  if ((uses & (kUsesScore | kUsesKey)) == 0) return kAlongRows;
  if ((uses & (kUsesScore | kUsesRow)) == 0) return kAlongKeys;
  return drift_of(function, load, facts) == 0 ? kAlongDiagonals : kSingleBlocks;
}

std::vector<int> summarised_sides(const Function& function, const std::vector<NodeFacts>& facts) {
  std::vector<int> sides(function.tensors.size(), -1);
  for (const onchip_node& node : function.nodes) {
    if (node.op != ONCHIP_OP_LOAD || node.type == ONCHIP_VALUE_REAL) continue;
    const std::span<const int32_t> indices = function.operands_of(node);
    const auto varies = [&](int index) { return (facts[index].uses & kVaries) != 0; };
    if (std::ranges::count_if(indices, varies) == 1)
      sides[node.slot] = static_cast<int>(std::ranges::find_if(indices, varies) - indices.begin());
  }
  return sides;
}

Kind score_traits(const Function& function, const std::vector<NodeFacts>& facts) {
  int cost = 0;
  for (int place = 0; place < function.size(); ++place) {
    if ((facts[place].uses & kVaries) != 0) cost += cost_of(function.nodes[place], facts[place]);
  }
  const bool positional = (facts[function.result()].uses & ~kUsesScore) != 0 || cost > 8;
  // ptxas interleaves the evaluations of a fragment. Small blocks also keep a long function quick to compile.
  const int registers = !positional ? 52 : cost <= 10 ? 64 : cost <= 40 ? 88 : 112;
  return {.scores = true, .positional = positional, .registers = registers, .is_long = cost > 120};
}

}  // namespace onchip::function
