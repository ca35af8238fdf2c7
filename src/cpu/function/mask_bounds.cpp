#include "cpu/function/mask_bounds.hpp"

namespace onchip::cpu {
namespace {

Interval interval_of_range(Range range, int shift = 0) { return {range.begin + shift, range.end - 1 + shift}; }

Interval interval_of_argument(int op, const RowBox& box, Range keys) {
  if (op == ONCHIP_OP_BATCH) return {box.batch, box.batch};
  if (op == ONCHIP_OP_HEAD) return interval_of_range(box.heads);
  if (op == ONCHIP_OP_KEY) return interval_of_range(keys);
  return interval_of_range(box.rows, op == ONCHIP_OP_POSITION ? box.first_position : 0);
}

}  // namespace

MaskBounds::MaskBounds(const Function& function, double pairs) : function_(function) {
  constexpr double kPairsPerElement = 8;
  for (const onchip_tensor& tensor : function.tensors) tensors_.emplace_back(tensor, pairs / kPairsPerElement);
}

MaskContent MaskBounds::of(const RowBox& box, Range keys) const {
  // A real stands as any integer, which leaves every comparison and cast of it undecided.
  std::array<Interval, ONCHIP_MAX_FUNCTION_NODES> values;
  values[0] = Interval::any_integer();  // unused operands point here
  for (int place = 0; place < function_.size(); ++place) {
    const onchip_node& node = function_.nodes[place];
    const auto operand = [&](int at) { return values[node.operands[at]]; };
    if (node.type == ONCHIP_VALUE_REAL) {
      values[place] = Interval::any_integer();
    } else if (node.op <= ONCHIP_OP_KEY) {
      values[place] = interval_of_argument(node.op, box, keys);
    } else if (node.op == ONCHIP_OP_NUMBER) {
      const i64 given = function_.integers[node.slot];
      const i64 number = node.type == ONCHIP_VALUE_BOOL ? i64{given != 0} : given;
      values[place] = {number, number};
    } else if (node.op == ONCHIP_OP_LOAD) {
      values[place] = tensors_[node.slot].of({operand(0), operand(1), operand(2), operand(3)});
    } else {
      values[place] = interval_of(node.op, node.type == ONCHIP_VALUE_BOOL, operand(0), operand(1), operand(2));
    }
  }
  const Interval keeps = values[function_.result()];
  return {.kept = keeps.most != 0, .hidden = keeps.least == 0};
}

}  // namespace onchip::cpu
