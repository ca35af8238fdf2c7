// Evaluates a function for one panel and one tile of keys, node by node. A node that depends on no key, or on no row,
// is computed once for the tile. The others are computed for a strip of keys at a time, which stays in the cache.
#pragma once

#include <span>
#include <vector>

#include "core/function.hpp"
#include "cpu/tile_ops.hpp"

namespace onchip::cpu {

inline constexpr int kStripKeys = 16;

class Evaluator {
 public:
  // Computes only what the `outputs` need. With `one_head`, all rows of a panel are of the same head.
  Evaluator(const Function& function, std::span<const int> outputs, const TileOps& ops, bool one_head);

  // Calls visit(first, count) for each strip, where `first` counts from keys.begin. `scores` are those of a ScoreTile,
  // which the visit may overwrite in its strip.
  template <typename Visit>
  void for_each_strip(const Panel& panel, Range keys, const float* scores, Visit visit) {
    start_tile(panel, keys);
    for (int first = 0; first < keys.size(); first += kStripKeys) {
      const LineCount count = {min(kStripKeys, keys.size() - first), panel.rows};
      compute_strip(first, count, scores);
      visit(first, count);
    }
  }

  // During a visit, it has a line for each key of the strip.
  [[nodiscard]] Lines output(int node) const { return values_[node].by_pair; }

 private:
  // What a node depends on, as bits.
  enum Varies : int { kNot = 0, kByRow = 1, kByKey = 2, kByPair = 3 };

  struct Value {
    int varies = kNot;
    Lines own;      // what varies by key alone has a key in each lane
    Lines by_pair;  // a key in each line, and a row in each lane
  };

  struct Argument {
    int op;
    Lines lines;
  };

  struct Spread {
    int type;
    Lines by_key;
    Lines by_pair;
  };

  struct alignas(64) CacheLine {
    char bytes[64];
  };

  void add_node(const Function& function, int place, bool one_head);
  Lines new_lines(int type, int count);
  Lines as_pairs(int node, int type);
  void start_tile(const Panel& panel, Range keys);
  void compute_strip(int first, LineCount count, const float* scores);

  const TileOps& ops_;
  std::vector<Value> values_;
  std::vector<Argument> arguments_;  // all but the score
  std::vector<Spread> spread_;       // values by key that pairs use
  Lines scores_;
  std::array<std::vector<Step>, kByPair + 1> steps_;
  std::vector<std::vector<CacheLine>> storage_;
};

}  // namespace onchip::cpu
