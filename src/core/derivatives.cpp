#include "core/derivatives.hpp"

#include <algorithm>
#include <numbers>

namespace onchip {

Derivatives::Derivatives(const Function& function)
    : function_(function), nodes_(function.nodes.begin(), function.nodes.end()), adjoints_(function.size(), kNone) {
  for (onchip_node& node : nodes_) {
    if (node.op != ONCHIP_OP_NUMBER || node.type != ONCHIP_VALUE_REAL) continue;
    reals_.push_back(function.reals[node.slot]);
    node.slot = static_cast<int>(reals_.size()) - 1;
  }
  zero_ = number(0);
  one_ = number(1);
  adjoints_.back() = one_;
  for (int place = function.result(); place >= 0; --place) {
    if (adjoints_[place] != kNone) pass_to_operands(place);
  }
  for (int place = 0; place < function.size(); ++place) {
    if (nodes_[place].op == ONCHIP_OP_SCORE) by_score_ = sum(by_score_, adjoints_[place]);
  }
}

Function Derivatives::extended() const { return {nodes_, function_.integers, reals_.data(), function_.tensors}; }

// Where a function has a corner or a pole, these follow PyTorch.
void Derivatives::pass_to_operands(int place) {
  const onchip_node node = nodes_[place];
  const int adjoint = adjoints_[place];
  const int first = node.operands[0];
  const int second = node.operands[1];
  const auto pass = [&](int operand, int term) { adjoints_[operand] = sum(adjoints_[operand], term); };
  switch (node.op) {
    case ONCHIP_OP_SCORE:
    case ONCHIP_OP_NUMBER:
    case ONCHIP_OP_LOAD:
    case ONCHIP_OP_CAST:
    case ONCHIP_OP_FLOOR:
    case ONCHIP_OP_ROUND:
      return;
    case ONCHIP_OP_WHERE:
      pass(second, append(ONCHIP_OP_WHERE, {first, adjoint, zero_}));
      return pass(node.operands[2], append(ONCHIP_OP_WHERE, {first, zero_, adjoint}));
    case ONCHIP_OP_ADD:
      pass(first, adjoint);
      return pass(second, adjoint);
    case ONCHIP_OP_SUBTRACT:
      pass(first, adjoint);
      return pass(second, product(adjoint, number(-1)));
    case ONCHIP_OP_MULTIPLY:
      pass(first, product(adjoint, second));
      return pass(second, product(adjoint, first));
    case ONCHIP_OP_DIVIDE: {
      const int quotient = append(ONCHIP_OP_DIVIDE, {adjoint, second});
      pass(first, quotient);
      return pass(second, product(product(quotient, place), number(-1)));
    }
    case ONCHIP_OP_MINIMUM:
    case ONCHIP_OP_MAXIMUM: {
      const int is_tie = append(ONCHIP_OP_EQUAL, {first, second}, ONCHIP_VALUE_BOOL);
      const int share = append(ONCHIP_OP_WHERE, {is_tie, product(adjoint, number(0.5F)), adjoint});
      pass(first, only_if(ONCHIP_OP_EQUAL, first, place, share));
      return pass(second, only_if(ONCHIP_OP_EQUAL, second, place, share));
    }
    case ONCHIP_OP_POWER: {
      const int lower_power = append(ONCHIP_OP_POWER, {first, append(ONCHIP_OP_SUBTRACT, {second, one_})});
      pass(first, product(adjoint, unless_zero(second, product(second, lower_power))));
      return pass(second, product(adjoint, unless_zero(first, product(place, append(ONCHIP_OP_LOG, {first})))));
    }
    default:
      return pass(first, product(adjoint, unary_derivative(node.op, first, place)));
  }
}

int Derivatives::unary_derivative(int op, int operand, int value) {
  const auto over = [&](float numerator, int divisor) {
    return append(ONCHIP_OP_DIVIDE, {number(numerator), divisor});
  };
  const auto one_less = [&](int node) { return append(ONCHIP_OP_SUBTRACT, {one_, node}); };
  switch (op) {
    case ONCHIP_OP_ABS: {
      const int rising = only_if(ONCHIP_OP_LESS, zero_, operand, one_);
      return append(ONCHIP_OP_SUBTRACT, {rising, only_if(ONCHIP_OP_LESS, operand, zero_, one_)});
    }
    case ONCHIP_OP_SQRT:
      return over(0.5F, value);
    case ONCHIP_OP_EXP:
      return value;
    case ONCHIP_OP_EXP2:
      return product(value, number(std::numbers::ln2_v<float>));
    case ONCHIP_OP_EXPM1:
      return sum(value, one_);
    case ONCHIP_OP_LOG:
      return over(1, operand);
    case ONCHIP_OP_LOG2:
      return over(std::numbers::log2e_v<float>, operand);
    case ONCHIP_OP_LOG1P:
      return over(1, sum(operand, one_));
    case ONCHIP_OP_TANH:
      return one_less(product(value, value));
    case ONCHIP_OP_SIGMOID:
      return product(value, one_less(value));
    case ONCHIP_OP_SIN:
      return append(ONCHIP_OP_COS, {operand});
    case ONCHIP_OP_COS: {
      const int sine = append(ONCHIP_OP_SIN, {operand});
      return product(sine, number(-1));
    }
    default: {  // erf
      const int square = product(operand, operand);
      const int bell = append(ONCHIP_OP_EXP, {product(square, number(-1))});
      return product(bell, number(2 * std::numbers::inv_sqrtpi_v<float>));
    }
  }
}

int Derivatives::append(onchip_op op, std::initializer_list<int> operands, int type) {
  onchip_node node = {op, type, 0, {}};
  std::ranges::copy(operands, node.operands);
  nodes_.push_back(node);
  return static_cast<int>(nodes_.size()) - 1;
}

int Derivatives::number(float value) {
  const int place = append(ONCHIP_OP_NUMBER, {});
  nodes_[place].slot = static_cast<int>(reals_.size());
  reals_.push_back(value);
  return place;
}

int Derivatives::sum(int first, int second) {
  if (first == kNone || second == kNone) return first == kNone ? second : first;
  return append(ONCHIP_OP_ADD, {first, second});
}

int Derivatives::product(int left, int right) {
  return left == one_ ? right : append(ONCHIP_OP_MULTIPLY, {left, right});
}

int Derivatives::only_if(onchip_op comparison, int left, int right, int value) {
  return append(ONCHIP_OP_WHERE, {append(comparison, {left, right}, ONCHIP_VALUE_BOOL), value, zero_});
}

int Derivatives::unless_zero(int tested, int value) {
  return append(ONCHIP_OP_WHERE, {append(ONCHIP_OP_EQUAL, {tested, zero_}, ONCHIP_VALUE_BOOL), zero_, value});
}

}  // namespace onchip
