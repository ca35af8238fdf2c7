#include "cpu/bias_gradient.hpp"

namespace onchip::cpu {
namespace {

constexpr int kRegionRows = 4 * kPanelRows;
constexpr int kRegionKeys = 4 * kTileKeys;

// A broadcast side is one piece even if it is empty, so that the gradient is still written.
std::vector<Range> pieces_of(int length, int64_t stride, int step) {
  if (stride == 0) return {{0, length}};
  std::vector<Range> pieces;
  for (int first = 0; first < length; first += step) pieces.push_back({first, min(first + step, length)});
  return pieces;
}

int place_in(Range side, int index) { return side.size() == 1 ? 0 : index - side.begin; }

}  // namespace

std::vector<Work> BiasRegion::work(const Attention& problem) const {
  const int64_t group = problem.heads / problem.kv_heads;
  std::vector<Work> parts;
  for (int index = batch.begin; index < batch.end; ++index) {
    for (int kv_head = heads.begin / group; kv_head < heads.end / group; ++kv_head) {
      parts.push_back(whole_head(problem, index, kv_head).slice(tokens.begin * group, tokens.size() * group));
      parts.back().keys = keys;
    }
  }
  return parts;
}

std::vector<BiasRegion> bias_regions(const Backward& problem) {
  const Attention& forward = problem.forward;
  const View& tensor = problem.d_bias;
  const int group = forward.heads / forward.kv_heads;
  std::vector<BiasRegion> regions;
  for (const Range batch : pieces_of(forward.batch, tensor.batch_stride, 1)) {
    for (const Range heads : pieces_of(forward.heads, tensor.head_stride, group)) {
      for (const Range tokens : pieces_of(forward.q_tokens, tensor.token_stride, ceil_div(kRegionRows, group))) {
        for (const Range keys : pieces_of(forward.kv_tokens, tensor.dim_stride, kRegionKeys)) {
          regions.push_back({batch, heads, tokens, keys});
        }
      }
    }
  }
  return regions;
}

void BiasSums::start(const BiasRegion& region) {
  const auto own = [](Range side, int64_t stride) { return stride == 0 ? Range{0, 1} : side; };
  own_ = {own(region.batch, tensor_.batch_stride), own(region.heads, tensor_.head_stride),
          own(region.tokens, tensor_.token_stride), own(region.keys, tensor_.dim_stride)};
  sums_.assign(int64_t{own_.heads.size()} * own_.tokens.size() * own_.keys.size(), 0);
}

float* BiasSums::row(RowIndex index) {
  const int64_t head = place_in(own_.heads, index.head);
  return &sums_[(head * own_.tokens.size() + place_in(own_.tokens, index.token)) * own_.keys.size()];
}

void BiasSums::add(const Panel& panel, ScoreTile gradients) {
  const int step = own_.keys.size() == 1 ? 0 : 1;
  for (int lane = 0; lane < panel.rows; ++lane) {
    float* sums = row(panel.index[lane]) + place_in(own_.keys, gradients.keys.begin);
    for (int key = 0; key < gradients.keys.size(); ++key) sums[key * step] += gradients.data[key * kPanelRows + lane];
  }
}

void BiasSums::write(const TileOps& ops, bool accumulate) {
  for (int head = own_.heads.begin; head < own_.heads.end; ++head) {
    for (int token = own_.tokens.begin; token < own_.tokens.end; ++token) {
      const RowIndex index = {own_.batch.begin, token, head};
      ops.store(row(index), 1, own_.keys.size(), rows_at(tensor_, index, own_.keys.begin), accumulate);
    }
  }
}

}  // namespace onchip::cpu
