// Cuts the forward pass into tasks. The number of threads changes the cut, but never a bit of the result.
#pragma once

#include <vector>

#include "cpu/sequences.hpp"

namespace onchip::cpu {

struct ForwardPlan {
  static constexpr int64_t kUnsplit = -1;

  struct Task {
    Work work;
    int64_t first_partial = kUnsplit;  // where its rows go among the partial results, if it has only part of the keys
  };

  // A head under split-KV. Part p of row r is partial result first_partial + p * rows + r.
  struct Split {
    Work head;
    int parts = 0;
    int64_t first_partial = 0;
  };

  std::vector<Task> tasks;
  std::vector<Split> splits;
  int64_t partials = 0;
  int max_task_rows = 0;
  double cost = 0;
};

ForwardPlan plan_forward(const Attention& problem, int threads, const Pages* pages = nullptr);

}  // namespace onchip::cpu
