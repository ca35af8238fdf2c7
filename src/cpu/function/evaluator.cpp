#include "cpu/function/evaluator.hpp"

#include <algorithm>
#include <numeric>

namespace onchip::cpu {
namespace {

static_assert(kTileKeys % kPanelRows == 0, "the keys of a tile must fill whole lines");

std::vector<bool> needed_nodes(const Function& function, std::span<const int> outputs) {
  std::vector<bool> needed(function.size());
  for (const int output : outputs) needed[output] = true;
  for (int place = function.result(); place >= 0; --place) {
    if (!needed[place]) continue;
    for (const int operand : function.operands_of(function.nodes[place])) needed[operand] = true;
  }
  return needed;
}

void fill_with_number(const Function& function, const onchip_node& node, Lines to) {
  if (node.type == ONCHIP_VALUE_REAL) {
    std::fill_n(to.line<float>(0), kPanelRows, function.reals[node.slot]);
  } else if (node.type == ONCHIP_VALUE_INTEGER) {
    std::fill_n(to.line<i64>(0), kPanelRows, function.integers[node.slot]);
  } else {
    std::fill_n(to.line<int>(0), kPanelRows, int{function.integers[node.slot] != 0});
  }
}

void fill_with_argument(int op, const Panel& panel, Range keys, Lines lines) {
  i64* to = lines.line<i64>(0);
  if (op == ONCHIP_OP_KEY) return std::iota(to, to + kTileKeys, i64{keys.begin});
  // A value that does not vary meets keys in every lane, so the last row fills the rest.
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const int row = min(lane, panel.rows - 1);
    if (op == ONCHIP_OP_BATCH) to[lane] = panel.sequence;
    if (op == ONCHIP_OP_HEAD) to[lane] = panel.index[row].head;
    if (op == ONCHIP_OP_ROW) to[lane] = panel.position[row] - panel.first_position;
    if (op == ONCHIP_OP_POSITION) to[lane] = panel.position[row];
  }
}

}  // namespace

Evaluator::Evaluator(const Function& function, std::span<const int> outputs, const TileOps& ops, bool one_head)
    : ops_(ops), values_(function.size()) {
  const std::vector<bool> needed = needed_nodes(function, outputs);
  for (int place = 0; place < function.size(); ++place) {
    if (needed[place]) add_node(function, place, one_head);
  }
  for (const int output : outputs) as_pairs(output, function.nodes[output].type);
}

void Evaluator::add_node(const Function& function, int place, bool one_head) {
  const onchip_node& node = function.nodes[place];
  const std::span operands = function.operands_of(node);
  Value& value = values_[place];
  if (node.op == ONCHIP_OP_SCORE) {
    if (scores_.data == nullptr) scores_ = new_lines(node.type, kStripKeys);
    value = {kByPair, scores_, scores_};
    return;
  }
  if (node.op == ONCHIP_OP_ROW || node.op == ONCHIP_OP_POSITION) value.varies = kByRow;
  if (node.op == ONCHIP_OP_HEAD && !one_head) value.varies = kByRow;
  if (node.op == ONCHIP_OP_KEY) value.varies = kByKey;
  for (const int operand : operands) value.varies |= values_[operand].varies;
  constexpr int kLines[] = {1, 1, kTileKeys / kPanelRows, kStripKeys};
  value.own = new_lines(node.type, kLines[value.varies]);
  if (value.varies != kByKey) value.by_pair = value.own;

  if (node.op == ONCHIP_OP_NUMBER) return fill_with_number(function, node, value.own);
  if (node.op <= ONCHIP_OP_KEY) return arguments_.push_back({node.op, value.own});
  Step step = {node.op,   node.type, 0,
               value.own, {},        node.op == ONCHIP_OP_LOAD ? &function.tensors[node.slot] : nullptr};
  for (size_t at = 0; at < operands.size(); ++at) {
    step.operand_type = function.nodes[operands[at]].type;
    step.operands[at] = value.varies == kByPair ? as_pairs(operands[at], step.operand_type) : values_[operands[at]].own;
  }
  steps_[value.varies].push_back(step);
}

Lines Evaluator::new_lines(int type, int count) {
  const size_t value_bytes = type == ONCHIP_VALUE_INTEGER ? sizeof(i64) : sizeof(float);
  return {storage_.emplace_back(count * kPanelRows * value_bytes / sizeof(CacheLine)).data(),
          count == 1 ? 0 : kPanelRows};
}

Lines Evaluator::as_pairs(int node, int type) {
  Value& value = values_[node];
  if (value.by_pair.data == nullptr) {
    value.by_pair = new_lines(type, kStripKeys);
    spread_.push_back({type, value.own, value.by_pair});
  }
  return value.by_pair;
}

void Evaluator::start_tile(const Panel& panel, Range keys) {
  for (const Argument& argument : arguments_) fill_with_argument(argument.op, panel, keys, argument.lines);
  for (const Step& step : steps_[kNot]) ops_.evaluate(step, {1, kPanelRows});
  for (const Step& step : steps_[kByRow]) ops_.evaluate(step, {1, panel.rows});
  for (const Step& step : steps_[kByKey]) ops_.evaluate(step, {ceil_div(keys.size(), kPanelRows), kPanelRows});
}

void Evaluator::compute_strip(int first, LineCount count, const float* scores) {
  if (scores_.data != nullptr)
    std::copy_n(scores + first * kPanelRows, count.lines * kPanelRows, scores_.line<float>(0));
  for (const Spread& value : spread_) ops_.spread(value.by_key.data, value.type, first, count, value.by_pair);
  for (const Step& step : steps_[kByPair]) ops_.evaluate(step, count);
}

}  // namespace onchip::cpu
