// The derivatives of a score function, by reverse mode. They are more nodes of the same form, so a backend that can
// evaluate a function can evaluate them.
#pragma once

#include <initializer_list>
#include <vector>

#include "core/function.hpp"

namespace onchip {

class Derivatives {
 public:
  static constexpr int kNone = -1;

  explicit Derivatives(const Function& function);

  // The function's nodes in their places, and then the new ones. It points into this object.
  [[nodiscard]] Function extended() const;

  // The node with the derivative of the result by one of the function's nodes, or kNone if that is 0 everywhere.
  [[nodiscard]] int by_node(int node) const { return adjoints_[node]; }
  [[nodiscard]] int by_score() const { return by_score_; }
  // Whether a derivative is 1 everywhere, as in `score + bias`.
  [[nodiscard]] bool is_one(int derivative) const { return derivative == one_; }

 private:
  void pass_to_operands(int place);
  int unary_derivative(int op, int operand, int value);

  int append(onchip_op op, std::initializer_list<int> operands, int type = ONCHIP_VALUE_REAL);
  int number(float value);
  int sum(int first, int second);
  int product(int left, int right);
  int only_if(onchip_op comparison, int left, int right, int value);
  int unless_zero(int tested, int value);

  Function function_;
  std::vector<onchip_node> nodes_;
  std::vector<float> reals_;
  std::vector<int> adjoints_;
  int zero_ = kNone;
  int one_ = kNone;
  int by_score_ = kNone;
};

}  // namespace onchip
