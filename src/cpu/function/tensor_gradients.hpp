// The gradients of the tensors that a score function loads from. Any pair may add to any element, so the rows are dealt
// to shards, each with sums of its own. The shards depend on the shapes alone, and are added up in order.
#pragma once

#include <vector>

#include "core/derivatives.hpp"
#include "cpu/function/evaluator.hpp"
#include "cpu/sequences.hpp"

namespace onchip::cpu {

class TensorGradients {
 public:
  // One thread's way into the sums.
  class Adder {
   public:
    Adder(TensorGradients& gradients, const TileOps& ops);

    // Returns the blocks of rows that are to be added to this shard.
    std::span<const Work> start(int64_t shard);
    // `inputs` are the scores that the function was given, and `gradients` those of its results: 0 for hidden pairs.
    void add(const Panel& panel, const float* inputs, ScoreTile gradients);

   private:
    TensorGradients& gradients_;
    const TileOps& ops_;
    Evaluator evaluator_;
    double* sums_ = nullptr;
    std::vector<i64> offsets_;
  };

  TensorGradients(const Backward& problem, int most_rows);

  [[nodiscard]] int64_t shards() const { return std::ssize(blocks_); }
  void write() const;

 private:
  // The sums of one tensor, within those of a shard.
  struct Sums {
    onchip_tensor dense;  // only its shape and strides
    int64_t first;
    int64_t count;
  };

  const Backward& problem_;
  Derivatives derivatives_;
  std::vector<Sums> tensors_;
  std::vector<int> loads_;    // the nodes that pass a gradient to a wanted tensor
  std::vector<int> outputs_;  // their indices and derivatives
  std::vector<std::vector<Work>> blocks_;
  int64_t shard_size_ = 0;
  std::vector<double> sums_;
};

}  // namespace onchip::cpu
