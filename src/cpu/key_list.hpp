// Sparse attention: the keys that `indices` lists for a token.
#pragma once

#include <vector>

#include "cpu/sequences.hpp"

namespace onchip::cpu {

class KeyList {
 public:
  explicit KeyList(const Attention& problem) : problem_(problem) {}

  // Visits the rows of each token with those of its keys that lie in work.keys. Without indices, visits the whole work.
  template <typename Visit>
  void for_each_part(const Work& work, Visit visit) {
    if (!problem_.indices.present()) return visit(work);
    for (int64_t row = 0; row < work.rows; row += work.group) visit(listed(work.slice(row, work.group)));
  }

 private:
  // The result is valid until the next call.
  Work listed(Work token);

  const Attention& problem_;
  std::vector<int> keys_;
};

}  // namespace onchip::cpu
