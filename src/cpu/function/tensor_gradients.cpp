#include "cpu/function/tensor_gradients.hpp"

#include <algorithm>

#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

constexpr int64_t kMostShards = 64;
// Of all shards together, unless one alone needs more: 64 MB.
constexpr int64_t kMostSums = int64_t{1} << 23;
constexpr int kShardBlockRows = 4 * kPanelRows;

}  // namespace

TensorGradients::TensorGradients(const Backward& problem, int most_rows)
    : problem_(problem), derivatives_(problem.forward.score_mod) {
  for (const onchip_tensor& gradient : problem.d_score_tensors) {
    const bool has_elements = gradient.dtype != 0 && std::count(gradient.shape, gradient.shape + gradient.rank, 0) == 0;
    Sums sums = {gradient, shard_size_, has_elements ? 1 : 0};
    for (int side = gradient.rank - 1; side >= 0; --side) {
      sums.dense.strides[side] = sums.count;
      sums.count *= gradient.shape[side];
    }
    shard_size_ += tensors_.emplace_back(sums).count;
  }

  const Function& function = problem.forward.score_mod;
  for (int place = 0; place < function.size(); ++place) {
    const onchip_node& node = function.nodes[place];
    const int derivative = derivatives_.by_node(place);
    if (node.op != ONCHIP_OP_LOAD || tensors_[node.slot].count == 0 || derivative == Derivatives::kNone) continue;
    loads_.push_back(place);
    outputs_.push_back(derivative);
    std::ranges::copy(function.operands_of(node), std::back_inserter(outputs_));
  }
  if (loads_.empty()) return;

  const int64_t most_shards = std::clamp<int64_t>(kMostSums / shard_size_, 1, kMostShards);
  const int step = min(most_rows, kShardBlockRows);
  int64_t dealt = 0;
  for (const Work& head : whole_heads(problem.forward)) {
    for (int64_t row = 0; row < head.rows; row += step, ++dealt) {
      if (dealt < most_shards) blocks_.emplace_back();
      blocks_[dealt % most_shards].push_back(head.slice(row, step));
    }
  }
  sums_.resize(shards() * shard_size_);
}

void TensorGradients::write() const {
  for (size_t slot = 0; slot < tensors_.size(); ++slot) {
    const Sums& sums = tensors_[slot];
    const onchip_tensor& gradient = problem_.d_score_tensors[slot];
    for (int64_t place = 0; place < sums.count; ++place) {
      stop_if_cancelled();
      int64_t offset = 0;
      for (int side = 0; side < gradient.rank; ++side) {
        offset += place / sums.dense.strides[side] % gradient.shape[side] * gradient.strides[side];
      }
      float& element = static_cast<float*>(gradient.data)[offset];
      double total = problem_.accumulate ? element : 0;
      for (int64_t shard = 0; shard < shards(); ++shard) total += sums_[shard * shard_size_ + sums.first + place];
      element = static_cast<float>(total);
    }
  }
}

TensorGradients::Adder::Adder(TensorGradients& gradients, const TileOps& ops)
    : gradients_(gradients),
      ops_(ops),
      evaluator_(gradients.derivatives_.extended(), gradients.outputs_, ops,
                 gradients.problem_.forward.heads == gradients.problem_.forward.kv_heads),
      offsets_(kStripKeys * kPanelRows) {}

std::span<const Work> TensorGradients::Adder::start(int64_t shard) {
  sums_ = &gradients_.sums_[shard * gradients_.shard_size_];
  return gradients_.blocks_[shard];
}

void TensorGradients::Adder::add(const Panel& panel, const float* inputs, ScoreTile gradients) {
  const Function& function = gradients_.problem_.forward.score_mod;
  evaluator_.for_each_strip(panel, gradients.keys, inputs, [&](int first, LineCount count) {
    for (const int load : gradients_.loads_) {
      const onchip_node& node = function.nodes[load];
      const Sums& tensor = gradients_.tensors_[node.slot];
      Lines indices[ONCHIP_MAX_RANK];
      for (int side = 0; side < tensor.dense.rank; ++side) indices[side] = evaluator_.output(node.operands[side]);
      ops_.locate(tensor.dense, indices, count, {offsets_.data(), kPanelRows});
      const Lines derivatives = evaluator_.output(gradients_.derivatives_.by_node(load));
      for (int line = 0; line < count.lines; ++line) {
        const float* of_results = gradients.data + (first + line) * kPanelRows;
        const float* factors = derivatives.line<float>(line);
        const i64* offsets = &offsets_[line * kPanelRows];
        for (int lane = 0; lane < count.lanes; ++lane) {
          // A hidden pair adds nothing, even where its derivative is not finite.
          if (of_results[lane] == 0 || offsets[lane] == kOutside) continue;
          sums_[tensor.first + offsets[lane]] += of_results[lane] * factors[lane];
        }
      }
    }
  });
}

}  // namespace onchip::cpu
