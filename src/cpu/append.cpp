#include <cmath>

#include "common/quantize_recipe.h"
#include "common/sequences.h"
#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

// One new token, with all its heads.
class NewToken {
 public:
  NewToken(const Append& problem, const TileOps& ops, RowIndex index) : problem_(problem), ops_(ops), index_(index) {
    find_place();
    if (place_ < 0 || problem.rotary_pairs == 0) return;
    const View& positions = problem.positions;
    const int position = positions.present() ? positions.as<int>()[offset_of(positions, index)] : place_;
    pairs_ = problem.rotary_pairs;
    ops.load(rows_at(problem.cos, {0, position, 0}), 1, pairs_, {cos_.data(), 0});
    ops.load(rows_at(problem.sin, {0, position, 0}), 1, pairs_, {sin_.data(), 0});
  }

  // The queries of a token without a place are copied as they are.
  void write_queries() {
    for (int head = 0; head < problem_.heads; ++head) {
      load(problem_.q, head, problem_.head_dim);
      rotate();
      ops_.store(row_.data(), 1, problem_.head_dim, rows_at(problem_.q_out, with_head(head)), false);
    }
  }

  void write_keys_and_values() {
    if (place_ < 0) return;
    for (int head = 0; head < problem_.kv_heads; ++head) {
      load(problem_.k, head, problem_.head_dim);
      rotate();
      store_in(problem_.cache.k, problem_.cache.scales.k, head, problem_.head_dim);
      load(problem_.v, head, problem_.v_head_dim);
      store_in(problem_.cache.v, problem_.cache.scales.v, head, problem_.v_head_dim);
    }
  }

 private:
  void find_place() {
    const View& offsets = problem_.cu_seqlens;
    Sequences packed;
    packed.count = problem_.batch;
    packed.q_starts = offsets.as<int>();
    packed.q_starts_stride = offsets.batch_stride;
    sequence_ = offsets.present() ? packed.holder_of(index_.token) : index_.batch;
    if (sequence_ < 0) return;
    const int end = offsets.present() ? packed.q_starts[(sequence_ + 1) * offsets.batch_stride] : problem_.tokens;
    place_ = problem_.cache.pages.length(sequence_) - (end - index_.token);
  }

  [[nodiscard]] RowIndex with_head(int head) const { return {index_.batch, index_.token, head}; }

  void load(const View& tensor, int head, int dim) {
    ops_.load(rows_at(tensor, with_head(head)), 1, dim, {row_.data(), 0});
  }

  void rotate() {
    const int step = problem_.interleaved ? 2 : 1;
    const int to_partner = problem_.interleaved ? 1 : pairs_;
    for (int pair = 0; pair < pairs_; ++pair) {
      const float x = row_[pair * step];
      const float y = row_[pair * step + to_partner];
      row_[pair * step] = x * cos_[pair] - y * sin_[pair];
      row_[pair * step + to_partner] = y * cos_[pair] + x * sin_[pair];
    }
  }

  [[nodiscard]] float dynamic_scale(int dim) const {
    float most = 0;
    for (int at = 0; at < dim; ++at) most = max(most, std::abs(row_[at]));
    const float scale = most / recipe::kLargestE4M3;
    return scale > 0 ? scale : 1;
  }

  void store_in(const View& cache, const View& scales, int head, int dim) {
    const RowIndex index = cache_index(problem_.cache.pages, sequence_, place_, head);
    if (scales.present()) {
      float& kept = cache_scale(scales, problem_.cache.scales.dynamic, sequence_, index);
      if (problem_.cache.scales.dynamic) kept = dynamic_scale(dim);
      const float scale = kept;
      for (int at = 0; at < dim; ++at) row_[at] /= scale;
    }
    ops_.store(row_.data(), 1, dim, rows_at(cache, index), false);
  }

  const Append& problem_;
  const TileOps& ops_;
  RowIndex index_;
  int sequence_ = -1;
  int place_ = -1;  // among its sequence's keys; negative outside every sequence, and in one of length 0
  int pairs_ = 0;
  RowValues cos_, sin_, row_;
};

}  // namespace

void append(const Append& problem, const TileOps& ops) {
  const int64_t elements = (int64_t{problem.heads} + 2 * problem.kv_heads) * problem.head_dim;
  for_each_row(problem.cu_seqlens.present() ? 1 : problem.batch, problem.tokens, 1, elements, [&](RowIndex index) {
    NewToken token(problem, ops, index);
    token.write_queries();
    token.write_keys_and_values();
  });
}

}  // namespace onchip::cpu
