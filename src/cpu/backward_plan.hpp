// Cuts the backward pass into tasks. Each gradient has one writer that adds its terms in a fixed order, so the number
// of threads changes the cut but never a bit of the result.
#pragma once

#include <vector>

#include "cpu/sequences.hpp"

namespace onchip::cpu {

struct BackwardPlan {
  struct Task {
    Work work;
    bool query_gradients = false;  // then it has all keys of its head
    bool key_gradients = false;    // then it has all rows that see its keys
    double cost = 0;
  };

  std::vector<Task> tasks;
  int block_rows = 0;  // how many rows a task takes at a time
  double cost = 0;
};

BackwardPlan plan_backward(const Backward& problem, int threads);

}  // namespace onchip::cpu
